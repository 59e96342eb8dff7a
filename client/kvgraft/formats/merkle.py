"""RFC 6962 Merkle trees: their hashes, and the proofs of inclusion and of consistency.

A proof is the hashes of some spans of leaves. `inclusion_spans` and `consistency_spans` say which, so the
registry that makes a proof and the client that checks it work from one definition.
"""

import hashlib
from collections.abc import Sequence
from functools import reduce

Span = tuple[int, int]
"""The leaves from the first index up to, but not including, the second."""

HASH_BYTES = 32


def leaf_hash(leaf: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


def subtrees(span: Span) -> list[tuple[int, int]]:
    """The complete subtrees that make up a span of a proof, left to right, as (level, index)."""
    found, (start, end) = [], span
    while start < end:
        level = (end - start).bit_length() - 1
        found.append((level, start >> level))
        start += 1 << level
    return found


def fold(hashes: Sequence[bytes]) -> bytes:
    """The hash of a span, from those of its complete subtrees."""
    if not hashes:
        return hashlib.sha256().digest()
    return reduce(lambda right, left: node_hash(left, right), reversed(hashes))


def append(edge: list[bytes], size: int, leaf: bytes) -> list[bytes]:
    """Add a leaf to `edge`, the hashes of `subtrees((0, size))`. Returns the new node of each level."""
    made = [leaf_hash(leaf)]
    while size & 1:
        made.append(node_hash(edge.pop(), made[-1]))
        size >>= 1
    edge.append(made[-1])
    return made


def _descend(target: int, size: int, *, to_leaf: bool) -> tuple[Span, list[Span]]:
    """Walk from the root towards the leaf `target`. Returns where it stops, and the siblings, bottom up."""
    start, end, siblings = 0, size, []
    while end - start > 1 and (to_leaf or end != target + 1):
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        if target < middle:
            siblings.append((middle, end))
            end = middle
        else:
            siblings.append((start, middle))
            start = middle
    return (start, end), siblings[::-1]


def inclusion_spans(index: int, size: int) -> list[Span]:
    return _descend(index, size, to_leaf=True)[1]


def consistency_spans(old: int, new: int) -> list[Span]:
    if not 0 < old < new:
        return []
    shared, siblings = _descend(old - 1, new, to_leaf=False)
    # If the old tree is itself a node of the new one, the verifier has its hash already.
    return siblings if shared[0] == 0 else [shared, *siblings]


def fits(spans: Sequence[Span], proof: Sequence[bytes]) -> bool:
    return len(proof) == len(spans) and all(len(node) == HASH_BYTES for node in proof)


def includes(root: bytes, size: int, index: int, hashed_leaf: bytes, proof: Sequence[bytes]) -> bool:
    if not 0 <= index < size or len(hashed_leaf) != HASH_BYTES:
        return False
    spans, node = inclusion_spans(index, size), hashed_leaf
    if not fits(spans, proof):
        return False
    for (start, _), sibling in zip(spans, proof, strict=True):
        node = node_hash(node, sibling) if start > index else node_hash(sibling, node)
    return node == root


def extends(old_root: bytes, old: int, new_root: bytes, new: int, proof: Sequence[bytes]) -> bool:
    """Whether the new tree starts with the old one. No proof can be made from an empty tree."""
    spans = consistency_spans(old, new)
    if not 0 < old <= new or not fits(spans, proof):
        return False
    nodes = list(zip(spans, proof, strict=True))
    before = after = nodes.pop(0)[1] if nodes and spans[0][1] == old else old_root
    for (start, _), sibling in nodes:
        if start >= old:
            after = node_hash(after, sibling)
        else:
            before, after = node_hash(sibling, before), node_hash(sibling, after)
    return (before, after) == (old_root, new_root)
