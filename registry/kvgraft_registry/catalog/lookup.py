"""Longest-prefix lookup.

An artifact that holds a step holds all the steps before it, so the longest match is found by
bisection: about log2(steps) probes of one index, however much is stored.

On PostgreSQL one statement finds the best match for several lookups, with the function in `lookup.sql`.
`search` is the same search in several statements, for SQLite. `next_best` goes on from a match on either.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import msgspec
import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.formats.keys import KeyId
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, schema
from kvgraft_registry.catalog.database import Transaction, postgres
from kvgraft_registry.catalog.schema import attestations, steps

_MOST_OTHER_FINGERPRINTS = 8

_STEP_KEYS = re.compile(r"(?:sha256:[0-9a-f]{64},)*+")
_LISTED_KEY_LENGTH = len("sha256:") + 64 + len(",")


@dataclass(slots=True)
class FoundPrefix:
    """An artifact that holds the start of a prompt, and what a client needs to check it."""

    depth: int
    """How many of the prompt's steps it holds."""
    signer: str
    artifact: int
    digest: Digest
    manifest: bytes | None
    """None if the client holds it."""
    envelopes: Sequence[bytes]


Answer: TypeAlias = FoundPrefix | pb.LookupPrefixResponse
"""A match, or the reply that says why there is none."""


class _Match(NamedTuple):
    """A place in the order of matches: the deepest first, then by signer, then by artifact."""

    depth: int
    signer: str
    artifact: int


class CheckedLookup:
    """A request that has been checked, so it cannot fail those that share its statement."""

    def __init__(self, request: pb.LookupPrefixRequest) -> None:
        fields = {
            "keys": _joined_hex(request.step_keys[:]),
            "depositors": [str(KeyId(key)) for key in request.depositors],
            "replayers": [str(KeyId(key)) for key in request.replayers],
            "replays": min(request.replays, limits.ATTESTATIONS),
            "accept_replayed": request.accept_replayed,
            "opening": Digest(request.opening).hex if request.opening else None,
            "held": [Digest(digest).hex for digest in request.held],
        }
        self.request = request
        self.json = msgspec.json.encode(fields).decode()


def _joined_hex(keys: Sequence[str]) -> str:
    """Check step keys, and join their hex digits. One pattern for all is much faster than a `Digest` each."""
    joined = ",".join([*keys, ""])
    if len(joined) != _LISTED_KEY_LENGTH * len(keys) or not _STEP_KEYS.fullmatch(joined):
        for key in keys:
            Digest(key)  # Raises for the one that is wrong.
    return joined.replace("sha256:", "").replace(",", "")


def best(db: Transaction, questions: Sequence[CheckedLookup]) -> list[Answer]:
    """Answer the first few of one namespace's questions, and at least one."""
    first = questions[0].request
    if db.dialect.name == "sqlite":
        return [search(db, first)]
    listed = ",".join(question.json for question in questions)
    rows = postgres.call_lookup(db, first.namespace, f"[{listed}]")
    answers: list[Answer] = []
    for depth, signer, artifact, digest, manifest, envelopes, signers, fingerprints in rows:
        if depth:
            answers.append(FoundPrefix(depth, signer, artifact, Digest.from_raw(digest), manifest, envelopes))
        else:
            answers.append(pb.LookupPrefixResponse(other_signers=signers, other_fingerprints=fingerprints))
    return answers


def search(db: Transaction, request: pb.LookupPrefixRequest) -> Answer:
    """Find the longest match with a statement for each probe, on any database."""
    if match := _Search(db, request).longest():
        return _load(db, request, match)
    return pb.LookupPrefixResponse(
        other_signers=_other_signers(db, request), other_fingerprints=_other_fingerprints(db, request)
    )


def next_best(
    db: Transaction, request: pb.LookupPrefixRequest, depth: int, signer: str, artifact: int
) -> Answer:
    """Return the match after this one, or an empty reply."""
    if match := _Search(db, request).after(_Match(depth, signer, artifact)):
        return _load(db, request, match)
    return pb.LookupPrefixResponse()


def _load(db: Transaction, request: pb.LookupPrefixRequest, match: _Match) -> FoundPrefix:
    digest = artifacts.numbered(db, match.artifact).digest
    manifest = None if digest in request.held else artifacts.manifest(db, match.artifact)
    envelopes = artifacts.envelopes(db, match.artifact, {*request.depositors, *request.replayers})
    return FoundPrefix(match.depth, match.signer, match.artifact, digest, manifest, envelopes)


def _is_trusted(request: pb.LookupPrefixRequest) -> list[sa.ColumnElement[bool]]:
    """Return the conditions under which the client would trust a row of the step index."""
    conditions: list[sa.ColumnElement[bool]] = [
        steps.c.signer.in_([str(KeyId(key)) for key in request.depositors])
    ]
    if not request.accept_replayed:
        conditions.append(steps.c.deposited)
    by_a_replayer = sa.and_(
        attestations.c.artifact == steps.c.artifact,
        attestations.c.signer.in_([str(KeyId(key)) for key in request.replayers]),
    )
    conditions.append(~sa.exists().where(by_a_replayer, attestations.c.kind == "dispute"))
    if request.replays:
        replays = sa.select(sa.func.count()).where(
            by_a_replayer, attestations.c.kind == "replay", attestations.c.signer != steps.c.signer
        )
        conditions.append(replays.scalar_subquery() >= min(request.replays, limits.ATTESTATIONS))
    return conditions


class _Search:
    """One request's probes of the step index. They share a query, which takes a step's key."""

    def __init__(self, db: Transaction, request: pb.LookupPrefixRequest) -> None:
        self._db = db
        self._keys = request.step_keys
        self._query = (
            sa.select(steps.c.signer, steps.c.artifact)
            .where(steps.c.namespace == request.namespace, steps.c.key == sa.bindparam("key"))
            .where(*_is_trusted(request))
            .order_by(steps.c.signer, steps.c.artifact)
            .limit(1)
        )

    def longest(self) -> _Match | None:
        count = len(self._keys)
        if not count:
            return None
        probed: dict[int, _Match | None] = {}

        def is_lacking(depth: int) -> bool:
            probed[depth] = self._probe(depth)
            return probed[depth] is None

        # Most prompts are a stored context and a question, or are not stored at all.
        if not is_lacking(count):
            return probed[count]
        if count == 1 or is_lacking(1):
            return None
        deepest = 1 + bisect_left(range(2, count), True, key=is_lacking)
        return probed[deepest]

    def after(self, previous: _Match) -> _Match | None:
        """Return the next match of the same length, or else the first of a shorter one."""
        for depth in range(previous.depth, 0, -1):
            conditions = []
            if depth == previous.depth:
                place = sa.tuple_(steps.c.signer, steps.c.artifact)
                conditions.append(place > (previous.signer, previous.artifact))
            if depth < len(self._keys):
                # What holds the next step too has been offered already.
                conditions.append(~self._holds_step(depth + 1))
            if match := self._probe(depth, *conditions):
                return match
        return None

    def _key(self, depth: int) -> Digest:
        return Digest(self._keys[depth - 1])

    def _holds_step(self, depth: int) -> sa.ColumnElement[bool]:
        other = steps.alias()
        return sa.exists().where(
            other.c.namespace == steps.c.namespace,
            other.c.signer == steps.c.signer,
            other.c.artifact == steps.c.artifact,
            other.c.key == self._key(depth),
        )

    def _probe(self, depth: int, *conditions: sa.ColumnElement[bool]) -> _Match | None:
        # A query that is used again unchanged keeps its cache key.
        query = self._query.where(*conditions) if conditions else self._query
        row = self._db.execute(query, {"key": self._key(depth)}).first()
        return _Match(depth, row.signer, row.artifact) if row else None


def _other_signers(db: Transaction, request: pb.LookupPrefixRequest) -> list[str]:
    """Return keys that deposited the prompt's first step, to explain a miss."""
    if not request.step_keys:
        return []
    anybody = (
        sa.select(steps.c.signer)
        .where(steps.c.namespace == request.namespace, steps.c.key == Digest(request.step_keys[0]))
        .where(steps.c.deposited)
        .order_by(steps.c.signer)
        .limit(1)
    )
    # A depositor that the client trusts, and that only lacks replays, is the more useful reason.
    trusted = anybody.where(steps.c.signer.in_(list(request.depositors)))
    return [*db.execute(trusted).scalars(), *db.execute(anybody).scalars()]


def _other_fingerprints(db: Transaction, request: pb.LookupPrefixRequest) -> list[bytes]:
    """Return the fields of some fingerprints that have a prompt with this opening, to explain a miss."""
    if not request.opening:
        return []
    columns = schema.artifacts.c
    query = (
        sa.select(columns.fingerprint, columns.fingerprint_fields)
        .where(columns.namespace == request.namespace, columns.opening == Digest(request.opening))
        .order_by(columns.fingerprint)
        .limit(1)
    )
    found: list[bytes] = []
    # One probe for each fingerprint, where DISTINCT would read every artifact.
    row = db.execute(query).first()
    while row and len(found) < _MOST_OTHER_FINGERPRINTS:
        found.append(row.fingerprint_fields)
        row = db.execute(query.where(columns.fingerprint > row.fingerprint)).first()
    return found
