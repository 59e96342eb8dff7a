"""Tokens that a deployment declares, so that its jobs hold one before anybody has logged in."""

from pathlib import Path

from kvgraft.base import canonical, text
from kvgraft.errors import InvalidInput
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.callers import tokens

FORMAT = 1


class _Declared(canonical.Record, frozen=True):
    """One owner's token."""

    file: str
    """It holds the secret, and is found from the folder of the file that names it."""
    grants: dict[str, str]


class _File(canonical.Record, frozen=True):
    """The TOML file of `--initial-tokens`, with a token for each owner."""

    format: int = FORMAT
    tokens: dict[str, _Declared] = {}  # noqa: RUF012


def _read(path: Path) -> str:
    return text.decode(text.read_file(path), str(path))


def apply(call: Call, path: Path) -> list[str]:
    """Make the tokens that a file declares. Return the owners whose tokens were revoked, and stay so."""
    table = text.parse_toml(_read(path), str(path))
    if type(table.get("format")) is int:
        canonical.require_format(table["format"], FORMAT, str(path))
    declared = canonical.convert(table, _File, str(path)).tokens
    secrets = {owner: _read(path.parent / token.file).strip() for owner, token in declared.items()}
    if len({*secrets.values()}) < len(secrets):
        raise InvalidInput(f"in {path}, two tokens have the same secret")
    revoked = []
    with call.change() as db:
        for owner, token in declared.items():
            try:
                made = tokens.declare(call, db, owner, token.grants, secrets[owner])
            except InvalidInput as error:
                raise InvalidInput(f"in {path}, the token of {owner}: {error}") from None
            if made.revoked:
                revoked.append(owner)
    return revoked
