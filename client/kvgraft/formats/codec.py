"""How a chunk is stored: a versioned header, then its bytes raw or in byte planes.

Only the top byte of a float, its sign and most of its exponent, is predictable. It is entropy-coded
with zstd. The other bytes are noise, and stay as they are. See docs/format.md.

Content is passed as *pieces*: flat arrays that, joined, make the chunk. They are usually views of a
model's cache, so state is coded and decoded with no copy in between.
"""

import struct
from collections.abc import Iterator, Sequence

import zstandard

from kvgraft.base import limits, moves
from kvgraft.base.digest import Bytes, Digest
from kvgraft.base.moves import Content, Move
from kvgraft.errors import IntegrityError
from kvgraft.formats.manifest import Chunk

_HEADER = struct.Struct("<4sBBHQ")  # magic, version, codec, item width, content size
_MAGIC, _VERSION = b"KVGC", 1
_RAW, _PLANES = 0, 1
_WIDTHS = (1, 2, 4)

HEADER_BYTES = _HEADER.size
MAX_STORED_BYTES = HEADER_BYTES + limits.CHUNK_BYTES

# Exponents rarely repeat in runs. With matching all but off, zstd is a plain Huffman coder, which on
# real state is both smaller and twice as fast as level 1.
_HUFFMAN = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    min_match=7,
    hash_log=6,
    chain_log=6,
    search_log=1,
    window_log=17,
    write_content_size=1,
)


def as_bytes(data: bytes | bytearray | memoryview) -> Bytes:
    import numpy as np

    return np.frombuffer(data, np.uint8)


def empty(size: int) -> Bytes:
    import numpy as np

    return np.empty(size, np.uint8)


def split(pieces: Sequence[Bytes]) -> Iterator[list[Bytes]]:
    """Regroup the pieces of a part as the pieces of each of its chunks."""
    if 0 < sum(map(len, pieces)) <= limits.CHUNK_BYTES:
        yield list(pieces)
        return
    group: list[Bytes] = []
    room = limits.CHUNK_BYTES
    for piece in pieces:
        while len(piece) >= room:
            yield [*group, piece[:room]]
            piece, group, room = piece[room:], [], limits.CHUNK_BYTES
        if len(piece):
            group.append(piece)
            room -= len(piece)
    if group:
        yield group


def name(pieces: Sequence[Bytes]) -> Chunk:
    return Chunk(Digest.of_pieces(pieces), sum(map(len, pieces)))


def names(contents: Sequence[Sequence[Bytes]]) -> list[Chunk]:
    """As `name`, and faster for several chunks."""
    batch = [Move(Content.of(pieces)) for pieces in contents]
    digests = zip(moves.mover.hash(batch), batch, strict=True)
    return [Chunk(Digest.from_raw(digest or b""), move.content.size) for digest, move in digests]


def raw_header(size: int, width: int = 1) -> bytes:
    """In a raw chunk, the width is only a hint for whoever encodes it again."""
    return _HEADER.pack(_MAGIC, _VERSION, _RAW, width, size)


def raw_width(header: bytes, chunk: Chunk) -> int:
    """The item width in a chunk's raw header, or 0 if it is no such header."""
    return next((width for width in _WIDTHS if header == raw_header(chunk.size, width)), 0)


def encode(pieces: Sequence[Bytes], width: int) -> bytes:
    """Encode content whose items are `width` bytes wide. It never grows by more than the header."""
    import numpy as np

    size = sum(map(len, pieces))
    if width in _WIDTHS and size % width == 0:
        if any(len(piece) % width for piece in pieces):
            pieces = [np.concatenate(pieces)]
        top = np.empty(size // width, np.uint8)
        low = np.empty((len(top), width - 1), np.uint8)
        at = 0
        for piece in pieces:
            items = piece.reshape(-1, width)
            top[at : at + len(items)] = items[:, -1]
            for plane in range(width - 1):
                low[at : at + len(items), plane] = items[:, plane]
            at += len(items)
        frame = zstandard.ZstdCompressor(compression_params=_HUFFMAN).compress(top.data)
        if len(frame) < len(top):
            return b"".join([_HEADER.pack(_MAGIC, _VERSION, _PLANES, width, size), low.ravel().data, frame])
    return b"".join([raw_header(size), *(piece.data for piece in pieces)])


def damaged(chunk: Chunk, why: str) -> IntegrityError:
    return IntegrityError(f"chunk {chunk.digest.short} is damaged: {why}")


def wrong_digest(chunk: Chunk) -> IntegrityError:
    return damaged(chunk, "its SHA-256 is wrong")


def verify(move: Move, chunk: Chunk) -> None:
    """Make a move, and check the digest. After an error its target holds garbage."""
    if moves.mover.hash([move]) != [chunk.digest.raw]:
        raise wrong_digest(chunk)


def unpack(stored: Bytes, chunk: Chunk) -> Content:
    """Check a stored chunk's header, and decompress its top plane. The content is not yet verified."""
    if not HEADER_BYTES < len(stored) <= HEADER_BYTES + chunk.size:
        raise damaged(chunk, f"{len(stored):,} bytes cannot encode {chunk.size:,}")
    magic, version, codec, width, size = _HEADER.unpack(stored[:HEADER_BYTES].data)
    if magic != _MAGIC or size != chunk.size:
        raise damaged(chunk, "its header is wrong")
    if version != _VERSION or codec not in (_RAW, _PLANES):
        raise damaged(chunk, f"version {version}, codec {codec} is unknown; a newer kvgraft may read it")
    body = stored[HEADER_BYTES:]
    if codec == _RAW and width in _WIDTHS and len(body) == size:
        return Content(size, [body], width, stored=stored)
    if codec == _RAW or width not in _WIDTHS or size % width:
        raise damaged(chunk, "its header does not fit its length")
    top = _top_plane(body, width, chunk)
    if width == 1:
        return Content(size, [top], stored=stored)
    return Content(size, [body[: size - len(top)]], width, top, stored)


def _top_plane(body: Bytes, width: int, chunk: Chunk) -> Bytes:
    count = chunk.size // width
    frame = body[chunk.size - count :].data
    try:
        # The frame's own claim decides how much zstd allocates, so it is checked first.
        if zstandard.frame_content_size(frame) != count:
            raise damaged(chunk, "its exponents have the wrong size")
        return as_bytes(zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False))
    except zstandard.ZstdError as error:
        raise damaged(chunk, str(error)) from None
