"""Ways in which a file is damaged."""

import random


def _flipped(path, chance):
    if data := bytearray(path.read_bytes()):
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


DAMAGE = {
    "deleted": lambda path, chance: path.unlink(),
    "emptied": lambda path, chance: path.write_bytes(b""),
    "cut": lambda path, chance: path.write_bytes(
        path.read_bytes()[: chance.randrange(path.stat().st_size or 1)]
    ),
    "zeroed": lambda path, chance: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": _flipped,
}


def damage(path, how, chance=None):
    DAMAGE[how](path, chance or random.Random(how))


def damage_in(folder, pattern, how):
    """Damage the one file in a folder that matches a pattern."""
    [path] = folder.glob(pattern)
    damage(path, how)
