"""How a chunk is stored: a versioned header, then its bytes raw or in byte planes.

Only the top byte of a float, its sign and most of its exponent, is predictable. It is entropy-coded
with zstd. The other bytes are noise, and stay as they are. See docs/format.md.

Content is passed as *pieces*: flat arrays that, joined, make the chunk. They are usually views of a
model's cache, so state is coded and decoded with no copy in between.
"""

import hashlib
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import zstandard

from kvgraft import limits, planes
from kvgraft.digest import Bytes, Digest
from kvgraft.errors import IntegrityError
from kvgraft.manifest import Chunk

_HEADER = struct.Struct("<4sBBHQ")  # magic, version, codec, item width, content size
_MAGIC, _VERSION = b"KVGC", 1
_RAW, _PLANES = 0, 1
_WIDTHS = (1, 2, 4)
_BLOCK = 1 << 18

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
    return np.frombuffer(data, np.uint8)


def split(pieces: Sequence[Bytes]) -> Iterator[list[Bytes]]:
    """Regroup the pieces of a part as the pieces of each of its chunks."""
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


def raw_header(size: int, width: int = 1) -> bytes:
    """In a raw chunk, the width is only a hint for whoever encodes it again."""
    return _HEADER.pack(_MAGIC, _VERSION, _RAW, width, size)


def width_of(stored: Bytes) -> int:
    return int(stored[6])


def is_raw(header: bytes, chunk: Chunk) -> bool:
    return any(header == raw_header(chunk.size, width) for width in _WIDTHS)


def encode(pieces: Sequence[Bytes], width: int) -> bytes:
    """Encode content whose items are `width` bytes wide. It never grows by more than the header."""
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


def decode_into(stored: Bytes, chunk: Chunk, targets: Sequence[Bytes]) -> None:
    """Decode into `targets`, and check the digest. After an error the targets hold garbage."""
    verify(_decoded(stored, chunk, targets), chunk)


def stream(stored: Bytes, chunk: Chunk) -> Iterator[Bytes]:
    """The content, a block at a time in the same memory. It is verified only once the iterator ends."""
    return _hashed(_decoded(stored, chunk, scratch(chunk)), chunk)


def checked(pieces: Sequence[Bytes], chunk: Chunk) -> Iterator[Bytes]:
    """As `stream`, for content that may change meanwhile: each block is copied before it is hashed."""
    return _hashed((block.copy() for piece in pieces for block in _blocks(piece)), chunk)


def _decoded(stored: Bytes, chunk: Chunk, targets: Sequence[Bytes]) -> Iterator[Bytes]:
    if sum(map(len, targets)) != chunk.size:
        raise IntegrityError(f"chunk {chunk.digest.short} does not have the size of the state it is for")
    if not HEADER_BYTES < len(stored) <= HEADER_BYTES + chunk.size:
        raise damaged(chunk, f"{len(stored):,} bytes cannot encode {chunk.size:,}")
    magic, version, codec, width, size = _HEADER.unpack(stored[:HEADER_BYTES].data)
    if magic != _MAGIC or size != chunk.size:
        raise damaged(chunk, "its header is wrong")
    if version != _VERSION or codec not in (_RAW, _PLANES):
        raise damaged(chunk, f"version {version}, codec {codec} is unknown; a newer kvgraft may read it")
    body = stored[HEADER_BYTES:]
    if codec == _RAW and width in _WIDTHS and len(body) == size:
        return _scatter(body, targets)
    if codec == _RAW or width not in _WIDTHS or size % width:
        raise damaged(chunk, "its header does not fit its length")
    if width == 1:
        return _scatter(_top_plane(body, width, chunk), targets)
    if any(len(target) % width for target in targets):
        return _scatter(decode(stored, chunk), targets)
    return _merge_planes(body, width, _top_plane(body, width, chunk), targets)


def _hashed(filled: Iterable[Bytes], chunk: Chunk) -> Iterator[Bytes]:
    """Each target is hashed as soon as it is filled, while it is still in the processor's cache."""
    sha = hashlib.sha256()
    for target in filled:
        sha.update(target.data)
        yield target
    if sha.digest() != chunk.digest.raw:
        raise damaged(chunk, "its SHA-256 is wrong")


def verify(filled: Iterable[Bytes], chunk: Chunk) -> None:
    deque(_hashed(filled, chunk), maxlen=0)


def _blocks(content: Bytes) -> list[Bytes]:
    return [content[at : at + _BLOCK] for at in range(0, len(content), _BLOCK)]


def scratch(chunk: Chunk) -> list[Bytes]:
    """Targets for content that nobody needs afterwards. They are all the same memory.

    That works because a target of a block's size is hashed before the next one is filled.
    """
    block = np.empty(min(chunk.size, _BLOCK), np.uint8)
    return [block[: chunk.size - at] for at in range(0, chunk.size, _BLOCK)]


def room(chunk: Chunk) -> list[Bytes]:
    """Targets that hold all of a chunk's content at once."""
    return _blocks(np.empty(chunk.size, np.uint8))


def decode(stored: Bytes, chunk: Chunk) -> Bytes:
    content = np.empty(chunk.size, np.uint8)
    decode_into(stored, chunk, _blocks(content))
    return content


def copy_into(content: Bytes, targets: Sequence[Bytes]) -> None:
    deque(_scatter(content, targets), maxlen=0)


def _scatter(content: Bytes, targets: Sequence[Bytes]) -> Iterator[Bytes]:
    at = 0
    for target in targets:
        target[:] = content[at : at + len(target)]
        at += len(target)
        yield target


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


def _merge_planes(body: Bytes, width: int, top: Bytes, targets: Sequence[Bytes]) -> Iterator[Bytes]:
    """A block's worth of targets at a time, so that each is still in the processor's cache when hashed."""
    first = at = end = 0
    for index, target in enumerate(targets, 1):
        end += len(target) // width
        if (end - at) * width >= _BLOCK or index == len(targets):
            planes.merge(body[at * (width - 1) :], top[at:end], width, targets[first:index])
            yield from targets[first:index]
            first, at = index, end
