"""Making a mirror's tags follow the source's: their values, their immutability and their versions' order.

A tag has a value for each fingerprint, which is the digest of the attestation that set it. The log names a
tag by its hidden form.
"""

from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict, IntegrityError
from kvgraft.formats.attestation import Attestation, Tag
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.log_format import hidden
from kvgraft.formats.reference import Reference
from kvgraft.operations.holdings import Holdings, TagValues
from kvgraft.operations.mirroring.run import MirrorRun
from kvgraft.operations.mirroring.version_order import Placement

_PLAIN_DATA = Fingerprint({}).digest
"""The fingerprint of a tag's value that is plain data."""


def follow(run: MirrorRun, theirs: Holdings) -> None:
    """Bring each tag that differs at the destination up to date."""
    placement = _placement(run, theirs)
    for tag in _in_order(run.ours, theirs):
        same_values = run.ours.tags.get(tag, {}) == _values_to_follow(run, tag, theirs)
        same_immutability = (tag in run.ours.immutable) == (tag in theirs.immutable)
        if same_values and same_immutability:
            continue
        with run.carrying(f"a tag in {run.namespace}", tag):
            plain = _plain_form(run, tag, theirs)
            with run.carrying(f"{run.namespace}/{plain}", tag):
                _follow_one(run, Reference.parse_tag(plain, run.namespace), theirs, placement)


def add_untagged_versions(run: MirrorRun) -> None:
    """Give their names to the artifacts whose tags have moved on, so that retention counts them."""
    reading = run.read_destination()
    versions = run.source_log.versions
    placement = Placement(versions, reading.versions, ())
    for name, digest in versions.lacking_in(reading.versions, reading.holdings.artifacts):
        with run.carrying(run.label(digest), digest):
            older_than = placement.next_newer(name, digest)
            run.destination.catalog.tags.add_version(run.namespace, name, digest, older_than)
            placement.add(name, digest)


def _in_order(ours: Holdings, theirs: Holdings) -> list[str]:
    """List both ends' tags in the order that the source set them, but for those that must pin a name first.

    Retention spares all under a name while it has a tag on plain data. Without that tag, a `gc --keep-last`
    during the run would take the name's other tags for versions. Only one is moved, and only if the name has
    none yet, so that a new index otherwise arrives after all that it lists.
    """
    on_data = [tag for tag, values in ours.tags.items() if _PLAIN_DATA in values]
    pinned_names = {tag.partition(":")[0] for tag in on_data if _PLAIN_DATA in theirs.tags.get(tag, {})}
    pins = []
    for tag in on_data:
        name = tag.partition(":")[0]
        if name not in pinned_names:
            pinned_names.add(name)
            pins.append(tag)
    return list(dict.fromkeys([*pins, *ours.tags, *theirs.tags]))


def _placement(run: MirrorRun, theirs: Holdings) -> Placement:
    about_to_be_tagged = {
        run.ours.artifact_of(value)
        for tag, values in run.ours.tags.items()
        for fingerprint, value in values.items()
        if theirs.tags.get(tag, {}).get(fingerprint) != value
    }
    return Placement(run.source_log.versions, run.read_destination().versions, about_to_be_tagged)


def _values_to_follow(run: MirrorRun, tag: str, theirs: Holdings) -> TagValues:
    """Return a tag's values at the destination, but for those that the source lacks only through disuse."""
    held = theirs.tags.get(tag, {})
    expired = run.source_log.expired
    expired_values = expired.tags.get(tag)
    if not expired_values:
        return held

    def is_spared(fingerprint: Digest | None) -> bool:
        if fingerprint in run.ours.tags.get(tag, {}):
            return False
        artifact = theirs.artifact_of(held[fingerprint])
        if artifact == expired_values.get(fingerprint):
            return artifact in expired.artifacts or artifact in run.ours.artifacts
        return not run.source_decides(artifact)

    return {fingerprint: value for fingerprint, value in held.items() if not is_spared(fingerprint)}


def _plain_form(run: MirrorRun, tag: str, theirs: Holdings) -> str:
    """Spell out a hidden tag. The log hides a file's name, so that comes from an artifact with the tag."""
    for catalog, holdings in ((run.source.catalog, run.ours), (run.destination.catalog, theirs)):
        if plain := holdings.spellings.get(tag):
            return plain
        for value in holdings.tags.get(tag, {}).values():
            row = catalog.artifacts.summary(run.namespace, holdings.artifact_of(value))
            for plain in row.tags if row else ():
                if hidden(plain) == tag:
                    return plain
    raise IntegrityError(f"no artifact has {tag}, which the log sets: run `kvgraft audit`")


def _follow_one(run: MirrorRun, reference: Reference, theirs: Holdings, placement: Placement) -> None:
    tags = run.destination.catalog.tags
    tag = hidden(f"{reference.name}:{reference.tag}")
    held = _values_to_follow(run, tag, theirs)
    new, stale = _changes(run, reference, tag, held, theirs)
    has_changes = bool(new or stale)
    was_immutable = tag in theirs.immutable
    must_be_immutable = _must_be_immutable(run, tag, theirs)

    # An immutable tag is opened for its changes, and closed again even if they fail.
    if was_immutable and (has_changes or not must_be_immutable):
        tags.set_immutable(reference, False)
        if not must_be_immutable:
            run.counts["tags"] += 1
    try:
        for entry in new:
            replaced = theirs.signed.get(held.get(entry.claim.fingerprint))
            older_than = placement.next_newer(reference.name, entry.subject)
            _set_value(run, entry, replaced.artifact if replaced else "", older_than)
            placement.add(reference.name, entry.subject)
        for fingerprint in stale:
            # If the source only let its artifact expire, that still goes by its use at the destination.
            keep = theirs.artifact_of(held[fingerprint]) in run.source_log.expired.artifacts
            tags.delete(reference, fingerprint=fingerprint, keep_artifacts=keep)
            run.counts["removed"] += 1
    finally:
        is_open = has_changes or not was_immutable
        has_a_value = bool(new) or len(held) > len(stale)
        if must_be_immutable and is_open and has_a_value:
            tags.set_immutable(reference, True)
            if not was_immutable:
                run.counts["tags"] += 1


def _changes(
    run: MirrorRun, reference: Reference, tag: str, held: TagValues, theirs: Holdings
) -> tuple[list[Attestation[Tag]], list[Digest | None]]:
    """Return the values to set at the destination, oldest first, and the fingerprints to remove there."""
    wanted = run.ours.tags.get(tag, {})
    differing = {each for each in {*wanted, *held} if wanted.get(each) != held.get(each)}
    signed = _signed_values(run, reference, {wanted[each] for each in differing & set(wanted)})
    new = [
        entry for entry in signed if run.is_still_valid(entry, theirs) and entry.subject in theirs.artifacts
    ]
    # A value that cannot be carried must not leave an older one in its place.
    not_replaced = (differing & set(held)) - {entry.claim.fingerprint for entry in new}
    stale = [each for each in not_replaced if run.source_decides(f"{tag} {each}" if wanted else tag)]
    return new, stale


def _must_be_immutable(run: MirrorRun, tag: str, theirs: Holdings) -> bool:
    has_only_expired = not run.ours.tags.get(tag) and bool(run.source_log.expired.tags.get(tag))
    if run.source_decides(tag) and not has_only_expired:
        return tag in run.ours.immutable
    return tag in theirs.immutable


def _signed_values(
    run: MirrorRun, reference: Reference, values: set[Digest | None]
) -> list[Attestation[Tag]]:
    """Fetch the attestations of these values of the source's tag, oldest first."""
    if not values:
        return []
    found = [entry for entry in run.source.verifier.tags.entries(reference) if entry.digest in values]
    if len(found) < len(values):
        raise IntegrityError("the source's tag is not what its log says: run `kvgraft audit`")
    return found[::-1]


def _set_value(run: MirrorRun, entry: Attestation[Tag], held_artifact: str, older_than: str) -> None:
    tags = run.destination.catalog.tags
    plain = f"{entry.claim.name}:{entry.claim.tag}"
    with run.carrying(f"{run.namespace}/{plain}", hidden(plain)):
        try:
            tags.set(run.namespace, entry.envelope, mirrored=True, older_than=older_than)
            run.counts["tags"] += 1
        except Conflict:
            # It is no problem if the destination made the same artifact, and tagged it.
            if held_artifact != entry.subject:
                raise
