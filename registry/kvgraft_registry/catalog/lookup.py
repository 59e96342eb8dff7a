"""Longest-prefix lookup.

An artifact that holds a step holds all the steps before it, so the longest match is found by
bisection: about log2(steps) probes of one index, however much is stored.

On PostgreSQL one statement finds the best match for several lookups, with the function that migration 0003
made. `_Search` is the same search in several statements, for SQLite and for the matches after the best.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.formats import manifest
from kvgraft.formats.keys import KeyId
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, schema
from kvgraft_registry.catalog.database import Transaction, postgres
from kvgraft_registry.catalog.schema import attestations, steps

_MOST_REASONS = 8


_STEP_KEYS = re.compile(r"(?:sha256:[0-9a-f]{64},)*+")
_ONE_STATEMENT = "SELECT * FROM kvgraft_lookup_1(%s, %s)"


@dataclass(slots=True)
class Found:
    depth: int
    signer: str
    artifact: int
    digest: Digest
    manifest: bytes | None
    """None if the client holds it."""
    envelopes: Sequence[bytes]


def index_key(step: Digest, format: int) -> Digest:
    return Digest.from_raw(manifest.index_key(step.raw, format))


def _formats(request: pb.LookupPrefixRequest) -> Sequence[int]:
    return [known for known in manifest.FORMATS if known in (request.formats or manifest.FORMATS)]


def _index_keys(request: pb.LookupPrefixRequest, depth: int) -> list[Digest]:
    return [index_key(Digest(request.step_keys[depth - 1]), each) for each in _formats(request)]


def _hex_keys(keys: Sequence[str], formats: Sequence[int]) -> str:
    """Each step's key in each format."""
    joined = ",".join([*keys, ""])
    if len(joined) != 72 * len(keys) or not _STEP_KEYS.fullmatch(joined):
        list(map(Digest, keys))  # Says which one is wrong.
    if formats == [manifest.FORMAT]:
        return joined.replace("sha256:", "").replace(",", "")
    return b"".join(manifest.index_key(bytes.fromhex(key[7:]), f) for key in keys for f in formats).hex()


class Question:
    """A request that has been checked, so it cannot fail those that share its statement."""

    def __init__(self, request: pb.LookupPrefixRequest) -> None:
        formats = _formats(request)
        fields = {
            "keys": _hex_keys(request.step_keys[:], formats),
            "formats": len(formats) or 1,
            "depositors": [str(KeyId(key)) for key in request.depositors],
            "replayers": [str(KeyId(key)) for key in request.replayers],
            "replays": min(request.replays, limits.ATTESTATIONS),
            "accept_replayed": request.accept_replayed,
            "opening": Digest(request.opening).hex if request.opening else None,
            "held": [Digest(digest).hex for digest in request.held],
        }
        self.request, self.json = request, msgspec.json.encode(fields).decode()


def best(db: Transaction, questions: Sequence[Question]) -> list[Found | pb.LookupPrefixResponse]:
    """For each, the longest match, or a reply that explains why there is none.

    They are of one namespace. It may answer only the first few, and at least one.
    """
    first = questions[0].request
    if db.dialect.name == "sqlite":
        return [_loaded(db, first, *_Search(db, first).longest()) or _explain_miss(db, first)]
    rows = postgres.rows(db, _ONE_STATEMENT, (first.namespace, f"[{','.join(q.json for q in questions)}]"))
    return [
        Found(depth, signer, artifact, Digest.from_raw(digest), data, envelopes)
        if depth
        else pb.LookupPrefixResponse(other_signers=signers, other_fingerprints=others)
        for depth, signer, artifact, digest, data, envelopes, signers, others in rows
    ]


def next_best(
    db: Transaction, request: pb.LookupPrefixRequest, depth: int, signer: str, artifact: int
) -> Found | pb.LookupPrefixResponse:
    """The match after this one, or an empty reply."""
    found = _loaded(db, request, *_Search(db, request).after(depth, signer, artifact))
    return found or pb.LookupPrefixResponse()


def _loaded(db: Transaction, request: pb.LookupPrefixRequest, depth: int, row: Any) -> Found | None:
    if row is None:
        return None
    digest = artifacts.numbered(db, row.artifact).digest
    data = None if digest in request.held else artifacts.manifest(db, row.artifact)
    envelopes = artifacts.envelopes(db, row.artifact, {*request.depositors, *request.replayers})
    return Found(depth, row.signer, row.artifact, digest, data, envelopes)


class _Search:
    def __init__(self, db: Transaction, request: pb.LookupPrefixRequest) -> None:
        self._db = db
        self._request = request
        self._keys = request.step_keys
        query = sa.select(steps.c.signer, steps.c.artifact).where(
            steps.c.namespace == request.namespace,
            steps.c.key == sa.bindparam("key"),
            steps.c.signer.in_([str(KeyId(key)) for key in request.depositors]),
        )
        if not request.accept_replayed:
            query = query.where(steps.c.deposited)
        witnesses = [str(KeyId(key)) for key in request.replayers]
        witnessed = attestations.c.artifact == steps.c.artifact, attestations.c.signer.in_(witnesses)
        query = query.where(~sa.exists().where(*witnessed, attestations.c.kind == "dispute"))
        if request.replays:
            by_others = attestations.c.kind == "replay", attestations.c.signer != steps.c.signer
            replays = sa.select(sa.func.count()).where(*witnessed, *by_others)
            query = query.where(replays.scalar_subquery() >= min(request.replays, limits.ATTESTATIONS))
        self._query = query.order_by(steps.c.signer, steps.c.artifact).limit(1)

    def first(self, depth: int, *more: sa.ColumnElement[bool]) -> Any:
        query = self._query.where(*more) if more else self._query
        rows = (self._db.execute(query, {"key": key}).first() for key in _index_keys(self._request, depth))
        return min(filter(None, rows), key=tuple, default=None)

    def longest(self) -> tuple[int, Any]:
        """How many steps the best artifact holds, and its row."""
        found = {}

        def lacking(depth: int) -> bool:
            found[depth] = self.first(depth)
            return found[depth] is None

        # Most prompts are a stored context and a question, or are not stored at all.
        count = len(self._keys)
        if not count or not lacking(count):
            return count, found.get(count)
        if count == 1 or lacking(1):
            return 0, None
        depth = 1 + bisect_left(range(2, count), True, key=lacking)
        return depth, found[depth]

    def after(self, depth: int, signer: str, artifact: int) -> tuple[int, Any]:
        """The next match of the same length, or else the first of a shorter one."""
        more = [sa.tuple_(steps.c.signer, steps.c.artifact) > (signer, artifact)]
        while depth:
            if depth < len(self._keys):
                deeper = steps.alias()
                same = [deeper.c[name] == steps.c[name] for name in ("namespace", "signer", "artifact")]
                more.append(
                    ~sa.exists().where(*same, deeper.c.key.in_(_index_keys(self._request, depth + 1)))
                )
            if row := self.first(depth, *more):
                return depth, row
            depth, more = depth - 1, []
        return 0, None


def _explain_miss(db: Transaction, request: pb.LookupPrefixRequest) -> pb.LookupPrefixResponse:
    reply = pb.LookupPrefixResponse()
    if request.step_keys:
        first = (steps.c.namespace == request.namespace) & steps.c.key.in_(_index_keys(request, 1))
        # A depositor that the client trusts, and that only lacks replays, is the more useful reason.
        for among in (steps.c.signer.in_(list(request.depositors)), sa.true()):
            signers = sa.select(steps.c.signer).where(first, steps.c.deposited, among).limit(1)
            reply.other_signers.extend(db.execute(signers).scalars())
    if request.opening:
        table = schema.artifacts
        query = (
            sa.select(table.c.fingerprint, table.c.fingerprint_fields).order_by(table.c.fingerprint).limit(1)
        )
        query = query.where(
            table.c.namespace == request.namespace, table.c.opening == Digest(request.opening)
        )
        # One probe for each fingerprint, where DISTINCT would read every artifact.
        row = db.execute(query).first()
        while row and len(reply.other_fingerprints) < _MOST_REASONS:
            reply.other_fingerprints.append(row.fingerprint_fields)
            row = db.execute(query.where(table.c.fingerprint > row.fingerprint)).first()
    return reply
