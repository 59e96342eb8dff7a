"""The queue of wanted prefixes. Workers share it by leases, on the database's clock."""

from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, LimitExceeded, NotFound
from kvgraft.formats import codec, encryption
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import learning, paging, schema
from kvgraft_registry.catalog.database import Condition, Transaction, fetch_all, has_rows, now, select_fields
from kvgraft_registry.catalog.keyring import Keyring
from kvgraft_registry.catalog.records import ArtifactRow
from kvgraft_registry.catalog.schema import step_results, wanted
from kvgraft_registry.catalog.usage import quotas

LIFETIME_SECONDS = 86_400
ATTEMPTS = 3
PAUSE_SECONDS = 30
"""How long a prefix waits after a failure."""

WAITING = "waiting"
LEASED = "leased"
SET_ASIDE = "set aside"
STATES = (WAITING, LEASED, SET_ASIDE)

_ABANDONED = "its worker stopped without a word, and the lease ran out"
_FAILURE_LENGTH = 500


@dataclass(frozen=True, slots=True)
class _Queued:
    """A wanted prefix, without its tokens."""

    namespace: str
    key: Digest
    fingerprint: Digest
    tokens: int
    posts: int
    posted_by: str
    created_at: float
    expires_at: float
    lease: str | None
    free_at: float
    attempts: int
    failure: str

    def state_at(self, time: float) -> str:
        if self.lease and self.free_at > time:
            return LEASED
        if self.attempts >= ATTEMPTS:
            return SET_ASIDE
        return WAITING


def _is_this(namespace: str, key: str) -> Condition:
    return (wanted.c.namespace == namespace) & (wanted.c.key == Digest(key))


def expire(db: Transaction, *where: Condition) -> None:
    db.execute(sa.delete(wanted).where(wanted.c.expires_at <= now(db), *where))


def post(
    db: Transaction,
    keyring: Keyring,
    actor: str,
    namespace: str,
    key: Digest,
    fingerprint: Digest,
    prefix: pb.Prefix,
) -> None:
    """Queue a prefix, or count one more request for it.

    The caller holds the namespace's row in `learning`, so posts take turns.
    """
    time = now(db)
    in_namespace = wanted.c.namespace == namespace
    expire(db, in_namespace)
    # One that is set aside gets no more time, so that it has another try once it has expired.
    expires_at = sa.case((wanted.c.attempts < ATTEMPTS, time + LIFETIME_SECONDS), else_=wanted.c.expires_at)
    queued = sa.update(wanted).where(_is_this(namespace, key))
    if db.execute(queued.values(posts=wanted.c.posts + 1, expires_at=expires_at)).rowcount:
        return
    if db.execute(sa.select(sa.func.count()).where(in_namespace)).scalar_one() >= limits.WANTED:
        raise LimitExceeded(
            f"the namespace {namespace} has {limits.WANTED:,} wanted prefixes, which is the limit: run "
            "`kvgraft work`, or see `kvgraft wanted`"
        )
    data = prefix.SerializeToString()
    if data_key := keyring.current(db, namespace):
        data = data_key.encrypt(key, codec.as_bytes(data)).tobytes()
    quotas.require_room(db, namespace, len(data))
    row = sa.insert(wanted).values(
        namespace=namespace,
        key=key,
        fingerprint=fingerprint,
        tokens=sum(prefix.segments),
        size=len(data),
        posts=1,
        posted_by=actor,
        created_at=time,
        expires_at=time + LIFETIME_SECONDS,
        free_at=time,
        attempts=0,
        failure="",
        prefix=data,
    )
    db.execute(row)


def _read_prefix(db: Transaction, keyring: Keyring, namespace: str, key: str) -> pb.Prefix:
    stored = db.execute(sa.select(wanted.c.prefix).where(_is_this(namespace, key))).scalar()
    data = codec.as_bytes(stored or b"")
    if version := encryption.version_of(data):
        data = keyring.key(db, namespace, version).decrypt(key, data)
    return pb.Prefix.FromString(data.tobytes())


def lease(db: Transaction, keyring: Keyring, request: pb.LeaseWantedRequest) -> pb.LeaseWantedResponse:
    """Lease the prefix that saves most for a worker's fingerprint, or else name one that has work."""
    time = now(db)
    namespace = request.namespace
    unexpired = sa.select(wanted.c.key).where(wanted.c.namespace == namespace, wanted.c.expires_at > time)
    best_free = (
        unexpired.where(wanted.c.free_at <= time, wanted.c.attempts < ATTEMPTS)
        .order_by((wanted.c.posts * wanted.c.tokens).desc(), wanted.c.created_at)
        .limit(1)
    )
    is_for_worker = wanted.c.fingerprint == Digest(request.fingerprint)

    # A call may arrive twice.
    key = db.execute(unexpired.where(is_for_worker, wanted.c.lease == request.lease)).scalar()
    if key is None:
        key = db.execute(best_free.where(is_for_worker).with_for_update(skip_locked=True)).scalar()
        if key:
            # An attempt counts from its start, since a prefix may kill its worker.
            taken = {
                "lease": request.lease,
                "free_at": time + request.seconds,
                "attempts": wanted.c.attempts + 1,
            }
            db.execute(sa.update(wanted).where(_is_this(namespace, key)).values(taken))
    if key:
        posted_at = db.execute(sa.select(wanted.c.created_at).where(_is_this(namespace, key))).scalar()
        prefix = _read_prefix(db, keyring, namespace, key)
        return pb.LeaseWantedResponse(key=key, prefix=prefix, posted_at=posted_at)
    if other := db.execute(best_free.where(~is_for_worker)).scalar():
        return pb.LeaseWantedResponse(
            other_fingerprint=_read_prefix(db, keyring, namespace, other).fingerprint
        )
    return pb.LeaseWantedResponse()


def _change_if_leased(
    db: Transaction, request: pb.RenewWantedRequest | pb.FinishWantedRequest, **values: object
) -> bool:
    is_leased = _is_this(request.namespace, request.key) & (wanted.c.lease == request.lease)
    return bool(db.execute(sa.update(wanted).where(is_leased).values(**values)).rowcount)


def renew(db: Transaction, request: pb.RenewWantedRequest) -> bool:
    """Extend a lease. Returns False if the worker has lost it."""
    return _change_if_leased(db, request, free_at=now(db) + request.seconds)


def give_back(db: Transaction, request: pb.FinishWantedRequest) -> None:
    """End a lease whose work was not done. Without a failure, the attempt does not count."""
    failure = " ".join(request.failure[:_FAILURE_LENGTH].replace("\0", "").split())
    if failure:
        _change_if_leased(db, request, lease=None, free_at=now(db) + PAUSE_SECONDS, failure=failure)
    else:
        _change_if_leased(db, request, lease=None, free_at=now(db), attempts=wanted.c.attempts - 1)


def fulfil(db: Transaction, key: str, artifact: ArtifactRow, posted_at: float) -> None:
    """Take a prefix off the queue because an artifact holds it, whoever has the lease by now."""
    its_step = sa.select(step_results.c.part).where(
        step_results.c.namespace == artifact.namespace,
        step_results.c.key == Digest(key),
        step_results.c.artifact == artifact.id,
    )
    if not has_rows(db, its_step):
        raise InvalidInput(f"{artifact.digest.short} does not hold the wanted prefix {Digest(key).short}")
    db.execute(sa.delete(wanted).where(_is_this(artifact.namespace, key)))
    # One that is older than the request was somebody's own deposit, and is not ours to collect.
    if 0 < posted_at <= artifact.created_at:
        learning.mark(db, artifact.id)


def _described(row: _Queued, time: float) -> pb.Wanted:
    is_abandoned = row.lease and row.free_at <= time
    return pb.Wanted(
        key=row.key,
        fingerprint=row.fingerprint,
        tokens=row.tokens,
        posts=row.posts,
        posted_by=row.posted_by,
        created_at=row.created_at,
        expires_at=row.expires_at,
        attempts=row.attempts,
        state=row.state_at(time),
        failure=_ABANDONED if is_abandoned else row.failure,
    )


def listing(db: Transaction, namespace: str) -> list[pb.Wanted]:
    time = now(db)
    query = select_fields(_Queued, wanted).where(wanted.c.namespace == namespace, wanted.c.expires_at > time)
    return [_described(row, time) for row in fetch_all(db, _Queued, query.order_by(wanted.c.created_at))]


def drop(db: Transaction, namespace: str, start: str) -> list[Digest]:
    """Drop the prefix whose key starts so or, with no start, all. Returns their keys."""
    is_chosen = wanted.c.namespace == namespace
    if start:
        is_chosen &= paging.starts_with(wanted.c.key, start)
    keys = list(db.execute(sa.select(wanted.c.key).where(is_chosen)).scalars())
    if start and not keys:
        raise NotFound(f"there is no wanted prefix {start:.19} in the namespace {namespace}")
    if start and len(keys) > 1:
        raise InvalidInput(f"several wanted prefixes start with {start}: give more digits")
    db.execute(sa.delete(wanted).where(is_chosen))
    return keys


def lengths(db: Transaction) -> dict[tuple[str, str], int]:
    """Count the prefixes by namespace and state. A namespace that learns has each count, if only as zero."""
    time = now(db)
    rows = fetch_all(db, _Queued, select_fields(_Queued, wanted).where(wanted.c.expires_at > time))
    counts = Counter((row.namespace, row.state_at(time)) for row in rows)
    learners = db.execute(sa.select(schema.learning.c.namespace).where(schema.learning.c.enabled)).scalars()
    return {(namespace, state): counts[namespace, state] for namespace in learners for state in STATES}
