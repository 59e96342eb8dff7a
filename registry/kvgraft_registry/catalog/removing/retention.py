"""The artifacts that retention lets go.

Whatever the rules, it keeps plain data, what an immutable tag holds, and what is tagged under a pinned name.
A name is pinned while one of its tags holds plain data. That data may refer to the name's other tags, as an
index does, so they are parts of one whole and not versions of each other.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError
from kvgraft.formats import attestation
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.reference import tag_of_file
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.conditions import FREEZES
from kvgraft_registry.catalog.database import Condition, Transaction, fetch_all, now, select_fields
from kvgraft_registry.catalog.records import ArtifactRow, ArtifactUse, TagRow
from kvgraft_registry.catalog.schema import artifacts, attestations, names, tags
from kvgraft_registry.catalog.usage import reads

_HAS_IMMUTABLE_TAG = sa.exists().where(tags.c.artifact == artifacts.c.id, FREEZES)


@dataclass(frozen=True, slots=True)
class _Version:
    """An artifact that has, or has had, a name."""

    name: str
    fingerprint: Digest
    id: int


def expired(
    db: Transaction,
    namespace: str,
    keep_last: int,
    unused_seconds: float,
    among: Collection[str] | None = None,
) -> list[ArtifactUse]:
    """List the artifacts that no rule keeps, oldest first. A rule that is zero is not in force."""
    if not keep_last and not unused_seconds:
        return []
    query = select_fields(ArtifactUse, artifacts).where(
        artifacts.c.namespace == namespace,
        artifacts.c.kind == "state",
        ~_HAS_IMMUTABLE_TAG,
        ~_is_pinned(db, namespace),
    )
    if among is not None:
        query = query.where(artifacts.c.digest.in_(among))
    if unused_seconds:
        query = query.where(artifacts.c.used_at < now(db) - unused_seconds - reads.RESOLUTION)
    rows = fetch_all(db, ArtifactUse, query.order_by(artifacts.c.id))
    if not keep_last:
        return rows

    ever_named: set[int] = set()
    newest: set[int] = set()
    for name, versions in _versions_by_name(db, namespace).items():
        ever_named.update(version.id for version in versions)
        newest |= _newest_of_name(db, namespace, name, versions, keep_last)
    if not unused_seconds:
        # An artifact that never had a name is no version of anything, so only its age can end it.
        rows = [row for row in rows if row.id in ever_named]
    return [row for row in rows if row.id not in newest]


def _is_pinned(db: Transaction, namespace: str) -> Condition:
    """Return the condition that an artifact is tagged under one of a namespace's pinned names."""
    holding_data = (
        sa.select(tags.c.name)
        .join_from(artifacts, tags)
        .where(artifacts.c.namespace == namespace, artifacts.c.kind == "data")
    )
    # Read apart and written into the statement, so that no planner looks for them again for each artifact.
    pinned = db.execute(holding_data.distinct()).scalars().all()
    is_listed = tags.c.name.in_(sa.bindparam("pinned", pinned, expanding=True, literal_execute=True))
    return sa.exists().where(tags.c.artifact == artifacts.c.id, is_listed)


def _versions_by_name(db: Transaction, namespace: str) -> dict[str, list[_Version]]:
    """Return the versions of each name, the newest first."""
    query = (
        sa.select(names.c.name, artifacts.c.fingerprint, artifacts.c.id)
        .join(artifacts)
        .where(artifacts.c.namespace == namespace)
        .order_by(names.c.change.desc())
    )
    by_name = defaultdict(list)
    for version in fetch_all(db, _Version, query):
        by_name[version.name].append(version)
    return by_name


def _newest_of_name(
    db: Transaction, namespace: str, name: str, versions: Sequence[_Version], count: int
) -> set[int]:
    """Return the newest `count` versions of a name for each fingerprint or, in a corpus, of each file."""
    by_fingerprint = defaultdict(list)
    for version in versions:
        by_fingerprint[version.fingerprint].append(version.id)
    newest = {number for numbers in by_fingerprint.values() for number in numbers[:count]}
    if len(newest) == len(versions):
        return newest  # Nothing would go, so no signature has to be checked.
    its_tags = sa.select(tags).where(tags.c.namespace == namespace, tags.c.name == name)
    current = fetch_all(db, TagRow, its_tags.where(tags.c.artifact.is_not(None)))
    if any(_names_a_file(db, tag) for tag in current):
        return _newest_of_corpus(db, versions, current, count)
    return newest


def _newest_of_corpus(
    db: Transaction, versions: Sequence[_Version], current: Sequence[TagRow], count: int
) -> set[int]:
    """Return each file's current version, and the `count - 1` before it."""
    tagged = {tag.artifact for tag in current if tag.artifact}
    if count == 1:
        return tagged
    earlier_by_file = defaultdict(list)
    for version in versions:
        if version.id not in tagged:
            file = next(_source_files(db, version.id), "")
            earlier_by_file[version.fingerprint, file].append(version.id)
    return tagged | {number for numbers in earlier_by_file.values() for number in numbers[: count - 1]}


def _names_a_file(db: Transaction, tag: TagRow) -> bool:
    """Whether a tag is that of a file in a corpus."""
    try:
        if attestation.verify_tag(tag.envelope).claim.file:
            return True
    except KvgraftError:  # A damaged one is for an audit to report.
        return False
    # Old corpora have tags with no signed `file`, which are named after the file that their artifact was read
    # from. Without this rule, `gc --keep-last` would take their files for versions, and delete them.
    return tag.artifact is not None and tag.tag in _source_files(db, tag.artifact)


def _source_files(db: Transaction, artifact: int) -> Iterator[str]:
    """Yield, spelled as a tag, the file of each of an artifact's deposits that had just one."""
    query = sa.select(attestations.c.envelope).where(
        attestations.c.artifact == artifact, attestations.c.kind == Deposit.kind
    )
    for envelope in db.execute(query.order_by(attestations.c.signer)).scalars().all():
        with suppress(KvgraftError):  # A damaged one is for an audit to report.
            claim = attestation.verify(envelope).claim
            if isinstance(claim, Deposit) and len(claim.sources) == 1:
                yield tag_of_file(claim.sources[0].name)


def untouched(db: Transaction, rows: Sequence[ArtifactUse], changes: int) -> list[ArtifactUse]:
    """Return those that nobody has used, tagged or frozen since they were read, at the count `changes`."""
    was_tagged = sa.exists().where(names.c.artifact == artifacts.c.id, names.c.change > changes)
    query = sa.select(artifacts.c.id, artifacts.c.used_at).where(
        artifacts.c.id.in_([row.id for row in rows]), ~was_tagged, ~_HAS_IMMUTABLE_TAG
    )
    last_use = {row.id: row.used_at for row in db.execute(query)}
    return [row for row in rows if last_use.get(row.id) == row.used_at]


def described(db: Transaction, rules: Mapping[int, Sequence[str]]) -> dict[int, pb.Removal]:
    """Describe some artifacts by their numbers, each with the rules that chose it."""
    found = {}
    for row in fetch_all(db, ArtifactRow, sa.select(artifacts).where(artifacts.c.id.in_(rules))):
        found[row.id] = pb.Removal(
            namespace=row.namespace,
            digest=row.digest,
            size=row.size,
            created_at=row.created_at,
            used_at=row.used_at,
            rules=rules[row.id],
        )
    their_names = sa.select(names).where(names.c.artifact.in_(found)).order_by(names.c.name)
    for name in db.execute(their_names):
        found[name.artifact].names.append(name.name)
    their_tags = sa.select(tags).where(tags.c.artifact.in_(found)).order_by(tags.c.name, tags.c.tag)
    for tag in db.execute(their_tags):
        found[tag.artifact].tags.append(f"{tag.name}:{tag.tag}")
    return found
