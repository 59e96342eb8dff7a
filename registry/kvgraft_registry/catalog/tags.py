"""Tags. Each holds one artifact for each fingerprint, under a signed counter that only grows."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict, InvalidInput, NotFound
from kvgraft.formats import log_format
from kvgraft.formats.attestation import Attestation, Tag
from kvgraft.formats.reference import check_name
from kvgraft.rpc import log_details
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, schema, transparency_log
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.database import Condition, Transaction, fetch_all, has_rows, identity, upsert
from kvgraft_registry.catalog.records import ArtifactRow, TagRow
from kvgraft_registry.catalog.schema import immutable_tags, names, tags

# Clients count up by one. Without a bound, one writer could use up a tag's counter for good.
_LONGEST_LEAP = 1_000_000
_HIDDEN_AT_ONCE = 200


def history(db: Transaction, namespace: str, name: str, tag: str) -> list[TagRow]:
    """Return a tag's row for each fingerprint, newest first, with those that have been removed."""
    if log_format.is_hidden(tag):
        raise InvalidInput(f"{name}:{tag} is how the log hides a file's name: use the file's own tag")
    check_name(tag, "tag")
    check_name(name, "name")
    # An erasure keeps a file's counter under its hidden name.
    hidden = log_format.hidden(f"{name}:{tag}").partition(":")[2]
    query = sa.select(tags).where(
        tags.c.namespace == namespace, tags.c.name == name, tags.c.tag.in_([tag, hidden])
    )
    return fetch_all(db, TagRow, query.order_by(tags.c.counter.desc()))


def _freezes(namespace: str, name: str, tag: str) -> Condition:
    """Return the condition that picks a tag's row in `immutable_tags`."""
    columns = immutable_tags.c
    return (columns.namespace == namespace) & (columns.name == name) & (columns.tag == tag)


def _is_immutable(db: Transaction, namespace: str, name: str, tag: str) -> bool:
    return has_rows(db, sa.select(immutable_tags).where(_freezes(namespace, name, tag)))


def _is_this(row: TagRow) -> Condition:
    return sa.and_(
        tags.c.namespace == row.namespace,
        tags.c.name == row.name,
        tags.c.tag == row.tag,
        tags.c.fingerprint == row.fingerprint,
    )


# Setting tags.


def apply(
    db: Transaction,
    actor: str,
    namespace: str,
    entry: Attestation[Tag],
    *,
    mirrored: bool = False,
    older_than: str = "",
) -> None:
    """Set a tag. Its artifact becomes the name's newest version, or the one just `older_than` another."""
    claim = entry.claim
    if claim.namespace != namespace:
        raise InvalidInput(
            f"the tag is signed for the namespace {claim.namespace!r:.80}, not for {namespace}"
        )
    artifact = artifacts.require(db, namespace, entry.subject)
    if artifact.fingerprint != claim.fingerprint:
        raise InvalidInput("the tag is signed for another fingerprint than its artifact's")
    rows = history(db, namespace, claim.name, claim.tag)
    if any(row.artifact and row.envelope == entry.envelope for row in rows):
        return  # The same call, sent again.
    signers.require(db, namespace, entry.signer, entry if mirrored else None, mirrored=mirrored)
    if _is_immutable(db, namespace, claim.name, claim.tag):
        if not _keeps_meaning(db, rows, artifact):
            raise artifacts.immutable_error(claim.name, claim.tag)
        # The signature is part of what is frozen: readers may trust only its signer.
        if any(row.artifact == artifact.id and signers.ended(db, row.signer) != "revoked" for row in rows):
            return
    _require_next_counter(entry, rows, mirrored=mirrored)
    others = [row for row in rows if row.artifact and row.fingerprint != claim.fingerprint]
    limits.require_at_most(limits.TAG_FINGERPRINTS, len(others) + 1, "fingerprints in one tag")

    new = TagRow(
        namespace=namespace,
        name=claim.name,
        tag=claim.tag,
        fingerprint=claim.fingerprint,
        artifact=artifact.id,
        counter=claim.counter,
        signer=str(entry.signer),
        envelope=entry.envelope,
    )
    upsert(db, tags, [asdict(new)], "artifact", "counter", "signer", "envelope")
    _log_tag(db, actor, entry, older_than)
    _set_version(db, artifact, claim.name, older_than)


def _keeps_meaning(db: Transaction, rows: Sequence[TagRow], artifact: ArtifactRow) -> bool:
    """Whether a tag would only hold what it does, or the same prompt for one more fingerprint."""
    others = [row.artifact for row in rows if row.artifact and row.artifact != artifact.id]
    query = sa.select(schema.artifacts).where(schema.artifacts.c.id.in_(others))
    for other in fetch_all(db, ArtifactRow, query):
        if other.fingerprint == artifact.fingerprint:
            return False
        if artifact.prompt is None or other.prompt != artifact.prompt:
            return False
    return True


def _require_next_counter(entry: Attestation[Tag], rows: Sequence[TagRow], *, mirrored: bool) -> None:
    """Raise unless a claim's counter is above those of the tag's rows, and not too far above."""
    claim = entry.claim
    highest = rows[0].counter if rows else 0
    rivals = rows
    if mirrored:
        # Clients compare counters within a fingerprint, so a mirror can fill in the others in any order.
        # It can also bring back this very claim after a removal, which may have kept only its digest.
        this_claim = (entry.envelope, entry.digest.raw)
        rivals = [
            row for row in rows if row.fingerprint == claim.fingerprint and row.envelope not in this_claim
        ]
    if any(claim.counter <= row.counter for row in rivals):
        raise Conflict(f"the tag {claim.name}:{claim.tag} has moved on to counter {highest}")
    limits.require_at_most(_LONGEST_LEAP, claim.counter - highest, "the growth of a tag's counter")


def _log_tag(db: Transaction, actor: str, entry: Attestation[Tag], older_than: str) -> None:
    claim = entry.claim
    spelled = f"{claim.name}:{claim.tag}"
    transparency_log.append(
        db,
        actor,
        "tag",
        claim.namespace,
        artifact=entry.subject,
        tag=log_format.hidden(spelled) if claim.file else spelled,
        key=entry.signer,
        attestation=entry.digest,
        fingerprint=claim.fingerprint,
        detail=log_details.of_version(claim.name, Digest(older_than)) if older_than else "",
    )


def set_immutable(db: Transaction, actor: str, request: pb.SetTagImmutableRequest) -> None:
    [row, *_] = _require_current(db, request.namespace, request.name, request.tag)
    if request.immutable:
        upsert(
            db, immutable_tags, [{"namespace": request.namespace, "name": request.name, "tag": request.tag}]
        )
    else:
        db.execute(sa.delete(immutable_tags).where(_freezes(request.namespace, request.name, request.tag)))
    event = "immutable" if request.immutable else "mutable"
    transparency_log.append(db, actor, event, request.namespace, tag=transparency_log.tag_name(row))


def _require_current(
    db: Transaction, namespace: str, name: str, tag: str, fingerprint: str = ""
) -> list[TagRow]:
    """Return a tag's rows that hold an artifact, for one fingerprint or for all. It must have some."""
    rows = [row for row in history(db, namespace, name, tag) if row.artifact]
    if fingerprint:
        rows = [row for row in rows if row.fingerprint == fingerprint]
    if not rows:
        raise NotFound(f"there is no tag {name}:{tag} in the namespace {namespace}")
    return rows


# The order of a name's versions, which retention goes by.


def add_version(db: Transaction, actor: str, request: pb.AddVersionRequest) -> None:
    """Make an artifact a version of a name without tagging it, unless it is one already."""
    artifact = artifacts.require(db, request.namespace, Digest(request.digest))
    name = check_name(request.name, "name")
    older_than = Digest(request.older_than) if request.older_than else ""
    if has_rows(db, sa.select(names).where(names.c.artifact == artifact.id, names.c.name == name)):
        return
    detail = log_details.of_version(name, older_than)
    transparency_log.append(
        db, actor, log_details.VERSION, request.namespace, artifact=artifact.digest, detail=detail
    )
    _set_version(db, artifact, name, older_than)


def _set_version(db: Transaction, artifact: ArtifactRow, name: str, older_than: str) -> None:
    """Make an artifact a name's newest version, or the one just `older_than` another that it has."""
    place = None
    if older_than:
        place = _free_place_before(db, artifact.namespace, name, older_than)
    row = {"artifact": artifact.id, "name": name, "change": place or identity(db).changes}
    upsert(db, names, [row], "change")


def _free_place_before(db: Transaction, namespace: str, name: str, newer: str) -> int | None:
    """Move a name's versions up by one, from `newer` on, and return the place that is left free."""
    in_namespace = sa.select(schema.artifacts.c.id).where(schema.artifacts.c.namespace == namespace)
    the_newer = in_namespace.where(schema.artifacts.c.digest == Digest(newer))
    its_place = sa.select(names.c.change).where(names.c.name == name, names.c.artifact.in_(the_newer))
    place: int | None = db.execute(its_place).scalar()
    if place:
        later = sa.update(names).where(
            names.c.name == name, names.c.change >= place, names.c.artifact.in_(in_namespace)
        )
        db.execute(later.values(change=names.c.change + 1))
    return place


# Removing tags.


def delete(
    db: Transaction, actor: str, request: pb.DeleteTagRequest, remember: Callable[[ArtifactRow], None]
) -> list[Digest]:
    """Remove a tag, and the artifacts that nothing else holds. `remember` gets each one's row first.

    Returns the digests of the artifacts that went.
    """
    rows = _require_current(db, request.namespace, request.name, request.tag, request.fingerprint)
    if request.counter:  # What was set after the caller looked stays.
        rows = [row for row in rows if row.counter <= request.counter]
    if _is_immutable(db, request.namespace, request.name, request.tag):
        raise artifacts.immutable_error(request.name, request.tag)
    removed = []
    for row in rows:
        artifact = _untag(db, actor, row)
        if request.keep_artifacts or has_rows(
            db, sa.select(tags.c.name).where(tags.c.artifact == artifact.id)
        ):
            continue
        remember(artifact)
        artifacts.remove(db, actor, artifact)
        removed.append(artifact.digest)
    return removed


def _untag(db: Transaction, actor: str, row: TagRow) -> ArtifactRow:
    """Remove one fingerprint of a tag, and return the artifact that it held."""
    assert row.artifact is not None
    db.execute(sa.update(tags).where(_is_this(row)).values(artifact=None))
    artifact = artifacts.numbered(db, row.artifact)
    transparency_log.append(
        db,
        actor,
        "untag",
        row.namespace,
        artifact=artifact.digest,
        tag=transparency_log.tag_name(row),
        fingerprint=row.fingerprint,
    )
    return artifact


def erase(db: Transaction, actor: str, artifact: int) -> None:
    """Remove an artifact's tags, even immutable ones. A file's counter stays, under its hidden name."""
    for row in fetch_all(db, TagRow, sa.select(tags).where(tags.c.artifact == artifact)):
        _untag(db, actor, row)
        if not any(other.artifact for other in history(db, row.namespace, row.name, row.tag)):
            thaw = sa.delete(immutable_tags).where(_freezes(row.namespace, row.name, row.tag))
            if db.execute(thaw).rowcount:
                transparency_log.append(
                    db, actor, "mutable", row.namespace, tag=transparency_log.tag_name(row)
                )
        _hide_if_a_file(db, row)


def _hide_if_a_file(db: Transaction, row: TagRow) -> None:
    """Keep only the hash of a removed tag's name, and of the attestation that spells it."""
    logged_tag = transparency_log.tag_name(row).partition(":")[2]
    if logged_tag == row.tag:
        return
    db.execute(sa.delete(tags).where(_is_this(row)))
    hidden = replace(row, tag=logged_tag, artifact=None, envelope=Digest.of(row.envelope).raw)
    upsert(db, tags, [asdict(hidden)], "counter", "envelope")


def hide_removed(db: Transaction, namespace: str, after: Sequence[object] | None) -> Sequence[object] | None:
    """Hide the names in a batch of the files' tags that were removed. Returns where to go on, if anywhere."""
    order = (tags.c.name, tags.c.tag, tags.c.fingerprint)
    query = sa.select(tags).where(tags.c.namespace == namespace, tags.c.artifact.is_(None))
    if after:
        query = query.where(sa.tuple_(*order) > tuple(after))
    rows = fetch_all(db, TagRow, query.order_by(*order).limit(_HIDDEN_AT_ONCE))
    for row in rows:
        _hide_if_a_file(db, row)
    if len(rows) < _HIDDEN_AT_ONCE:
        return None
    last = rows[-1]
    return last.name, last.tag, last.fingerprint
