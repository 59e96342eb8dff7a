"""The queue of wanted prefixes. Workers share it by leases, on the database's clock."""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, LimitExceeded, NotFound
from kvgraft.formats import codec, encryption
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import learning, paging, schema
from kvgraft_registry.catalog.database import Transaction, now
from kvgraft_registry.catalog.keyring import Keyring
from kvgraft_registry.catalog.schema import step_results, wanted
from kvgraft_registry.catalog.usage import quotas

LIFETIME_SECONDS = 86_400
ATTEMPTS = 3
PAUSE_SECONDS = 30
STATES = WAITING, LEASED, SET_ASIDE = "waiting", "leased", "set aside"

_ABANDONED = "its worker stopped without a word, and the lease ran out"
_SUMMARY = [column for column in wanted.c if column is not wanted.c.prefix]


def _one(namespace: str, key: str) -> sa.ColumnElement[bool]:
    return (wanted.c.namespace == namespace) & (wanted.c.key == Digest(key))


def _state(row: Any, time: float) -> str:
    if row.lease and row.free_at > time:
        return LEASED
    return SET_ASIDE if row.attempts >= ATTEMPTS else WAITING


def expire(db: Transaction, *where: sa.ColumnElement[bool]) -> None:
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
    """The caller holds the namespace's row in `learning`, so posts take turns."""
    ours, time = wanted.c.namespace == namespace, now(db)
    expire(db, ours)
    # One that is set aside gets no more time, so that it has another try once it has expired.
    ends = sa.case((wanted.c.attempts < ATTEMPTS, time + LIFETIME_SECONDS), else_=wanted.c.expires_at)
    again = sa.update(wanted).where(_one(namespace, key)).values(posts=wanted.c.posts + 1, expires_at=ends)
    if db.execute(again).rowcount:
        return
    if db.execute(sa.select(sa.func.count()).where(ours)).scalar_one() >= limits.WANTED:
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


def _prefix(db: Transaction, keyring: Keyring, namespace: str, key: str) -> pb.Prefix:
    data = codec.as_bytes(db.execute(sa.select(wanted.c.prefix).where(_one(namespace, key))).scalar() or b"")
    if version := encryption.version_of(data):
        data = keyring.key(db, namespace, version).decrypt(key, data)
    return pb.Prefix.FromString(data.tobytes())


def lease(db: Transaction, keyring: Keyring, request: pb.LeaseWantedRequest) -> pb.LeaseWantedResponse:
    """What saves most goes first. An attempt counts from its start, since a prefix may kill its worker."""
    time, namespace = now(db), request.namespace
    listed = sa.select(wanted.c.key).where(wanted.c.namespace == namespace, wanted.c.expires_at > time)
    free = listed.where(wanted.c.free_at <= time, wanted.c.attempts < ATTEMPTS)
    ours = wanted.c.fingerprint == Digest(request.fingerprint)
    best = free.order_by((wanted.c.posts * wanted.c.tokens).desc(), wanted.c.created_at).limit(1)
    # A call may arrive twice.
    held = db.execute(listed.where(ours, wanted.c.lease == request.lease)).scalar()
    key = held or db.execute(best.where(ours).with_for_update(skip_locked=True)).scalar()
    if key and not held:
        taken = {"lease": request.lease, "free_at": time + request.seconds, "attempts": wanted.c.attempts + 1}
        db.execute(sa.update(wanted).where(_one(namespace, key)).values(taken))
    if key:
        posted_at = db.execute(sa.select(wanted.c.created_at).where(_one(namespace, key))).scalar()
        return pb.LeaseWantedResponse(
            key=key, prefix=_prefix(db, keyring, namespace, key), posted_at=posted_at
        )
    other = db.execute(best.where(~ours)).scalar()
    return pb.LeaseWantedResponse(
        other_fingerprint=_prefix(db, keyring, namespace, other).fingerprint if other else b""
    )


def _change_own(db: Transaction, request: Any, **values: object) -> bool:
    own = _one(request.namespace, request.key) & (wanted.c.lease == request.lease)
    return bool(db.execute(sa.update(wanted).where(own).values(**values)).rowcount)


def renew(db: Transaction, request: pb.RenewWantedRequest) -> bool:
    return _change_own(db, request, free_at=now(db) + request.seconds)


def give_back(db: Transaction, request: pb.FinishWantedRequest) -> None:
    """Without a failure, the attempt does not count."""
    if failure := " ".join(request.failure[:500].replace("\0", "").split()):
        _change_own(db, request, lease=None, free_at=now(db) + PAUSE_SECONDS, failure=failure)
    else:
        _change_own(db, request, lease=None, free_at=now(db), attempts=wanted.c.attempts - 1)


def fulfil(db: Transaction, key: str, artifact: Any, posted_at: float) -> None:
    """Whoever holds the lease by now, the work is done."""
    holds = sa.select(step_results.c.part).where(
        step_results.c.namespace == artifact.namespace,
        step_results.c.key == Digest(key),
        step_results.c.artifact == artifact.id,
    )
    if not db.execute(holds).first():
        raise InvalidInput(f"{artifact.digest.short} does not hold the wanted prefix {Digest(key).short}")
    db.execute(sa.delete(wanted).where(_one(artifact.namespace, key)))
    # One that is older than the request was somebody's own deposit, and is not ours to collect.
    if 0 < posted_at <= artifact.created_at:
        learning.mark(db, artifact.id)


def listing(db: Transaction, namespace: str) -> list[pb.Wanted]:
    time = now(db)
    query = sa.select(*_SUMMARY).where(wanted.c.namespace == namespace, wanted.c.expires_at > time)
    copied = ("key", "fingerprint", "tokens", "posts", "posted_by", "created_at", "expires_at", "attempts")
    return [
        pb.Wanted(
            state=_state(row, time),
            failure=_ABANDONED if row.lease and row.free_at <= time else row.failure,
            **{name: getattr(row, name) for name in copied},
        )
        for row in db.execute(query.order_by(wanted.c.created_at))
    ]


def drop(db: Transaction, namespace: str, start: str) -> list[Digest]:
    """The one whose key starts so or, with no start, all."""
    chosen = [wanted.c.namespace == namespace, *([paging.starts_with(wanted.c.key, start)] if start else [])]
    keys = list(db.execute(sa.select(wanted.c.key).where(*chosen)).scalars())
    if start and not keys:
        raise NotFound(f"there is no wanted prefix {start:.19} in the namespace {namespace}")
    if start and len(keys) > 1:
        raise InvalidInput(f"several wanted prefixes start with {start}: give more digits")
    db.execute(sa.delete(wanted).where(*chosen))
    return keys


def lengths(db: Transaction) -> dict[tuple[str, str], int]:
    """By namespace and state. A namespace that learns has each, if only as zero."""
    time, on = now(db), sa.select(schema.learning.c.namespace).where(schema.learning.c.enabled)
    columns = wanted.c.namespace, wanted.c.lease, wanted.c.free_at, wanted.c.attempts
    rows = db.execute(sa.select(*columns).where(wanted.c.expires_at > time))
    counts = Counter((row.namespace, _state(row, time)) for row in rows)
    return {(name, state): counts[name, state] for name in db.execute(on).scalars() for state in STATES}
