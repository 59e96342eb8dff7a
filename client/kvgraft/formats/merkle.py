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
    """Return the complete subtrees that make up a span of a proof, left to right, as (level, index)."""
    start, end = span
    found = []
    while start < end:
        level = (end - start).bit_length() - 1
        found.append((level, start >> level))
        start += 1 << level
    return found


def fold(hashes: Sequence[bytes]) -> bytes:
    """Return the hash of a span, from those of its complete subtrees."""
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
    start = 0
    end = size
    siblings = []
    while end - start > 1 and (to_leaf or end != target + 1):
        # The left child has the largest power of two that is less than the span's length.
        middle = start + (1 << ((end - start - 1).bit_length() - 1))
        if target < middle:
            siblings.append((middle, end))
            end = middle
        else:
            siblings.append((start, middle))
            start = middle
    return (start, end), siblings[::-1]


def inclusion_spans(index: int, size: int) -> list[Span]:
    """Return the spans whose hashes prove that a leaf is in a tree."""
    return _descend(index, size, to_leaf=True)[1]


def consistency_spans(old: int, new: int) -> list[Span]:
    """Return the spans whose hashes prove that a tree of `new` leaves starts with one of `old`."""
    if not 0 < old < new:
        return []
    shared, siblings = _descend(old - 1, new, to_leaf=False)
    # If the old tree is itself a node of the new one, the verifier has its hash already.
    return siblings if shared[0] == 0 else [shared, *siblings]


def fits(spans: Sequence[Span], proof: Sequence[bytes]) -> bool:
    """Tell whether a proof has one hash for each span."""
    return len(proof) == len(spans) and all(len(node) == HASH_BYTES for node in proof)


def includes(root: bytes, size: int, index: int, hashed_leaf: bytes, proof: Sequence[bytes]) -> bool:
    """Tell whether a tree has this leaf at this index."""
    if not 0 <= index < size or len(hashed_leaf) != HASH_BYTES:
        return False
    spans = inclusion_spans(index, size)
    if not fits(spans, proof):
        return False
    node = hashed_leaf
    for (start, _), sibling in zip(spans, proof, strict=True):
        node = node_hash(node, sibling) if start > index else node_hash(sibling, node)
    return node == root


def extends(old_root: bytes, old: int, new_root: bytes, new: int, proof: Sequence[bytes]) -> bool:
    """Tell whether the new tree starts with the old one. No proof can be made from an empty tree."""
    spans = consistency_spans(old, new)
    if not 0 < old <= new or not fits(spans, proof):
        return False
    nodes = list(zip(spans, proof, strict=True))
    # Both roots are rebuilt from the last subtree that the trees share.
    # The proof starts with its hash, unless that subtree is the whole old tree.
    shared = old_root
    if spans and spans[0][1] == old:
        _, shared = nodes.pop(0)
    old_node = shared
    new_node = shared
    for (start, _), sibling in nodes:
        if start >= old:
            new_node = node_hash(new_node, sibling)
        else:
            old_node = node_hash(sibling, old_node)
            new_node = node_hash(sibling, new_node)
    return old_node == old_root and new_node == new_root
