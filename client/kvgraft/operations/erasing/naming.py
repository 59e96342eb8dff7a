"""What a reference names, or once named, by the log."""

from collections.abc import Container

from kvgraft.connection.log_follower import LogFollower
from kvgraft.errors import InvalidInput
from kvgraft.formats import log_format
from kvgraft.formats.log_format import Entry
from kvgraft.formats.reference import Reference


def history(log: LogFollower, namespace: str) -> list[Entry]:
    """Read a namespace's whole log, and return the entries that are about an artifact."""
    _, head = log.sync(namespace)
    entries = log.reader.walk(namespace, head, 0, [])
    return [entry for entry in entries if entry.body and entry.body.artifact]


def fellow_values(digests: Container[str], entries: list[Entry]) -> dict[str, str]:
    """Find each artifact that has ever shared a tag with one of `digests`. Returns that tag, by digest."""
    values = [
        (log_format.hidden(entry.body.tag), entry.body.tag, str(entry.body.artifact))
        for entry in entries
        if entry.body and entry.leaf.event == "tag"
    ]
    theirs = {tag for tag, _, digest in values if digest in digests}
    return {digest: spelled for tag, spelled, digest in values if tag in theirs}


def resolve(reference: Reference, entries: list[Entry]) -> tuple[list[str], list[str]]:
    """Return the digests that a reference names, or named when it was removed, and a tag's earlier ones."""
    about = [(entry, entry.body, str(entry.body.artifact)) for entry in entries if entry.body]
    if reference.digest:
        found = list({digest for _, _, digest in about if digest.startswith(reference.digest)})
        if len(found) > 1:
            raise InvalidInput(f"several artifacts start with {reference.digest}: give more digits")
        return found, []
    tag = log_format.hidden(f"{reference.name}:{reference.tag}")
    by_fingerprint: dict[object, str] = {}
    ever: list[str] = []
    removed: list[str] = []
    for entry, body, digest in about:
        if entry.leaf.event == "tag" and log_format.hidden(body.tag) == tag:
            by_fingerprint[body.fingerprint] = digest
            ever.append(digest)
            removed.clear()
        elif entry.leaf.event == "untag" and log_format.hidden(body.tag) == tag:
            removed.append(by_fingerprint.pop(body.fingerprint, digest))
    # An erasure that is run again must name no more than it did.
    erased = {digest for entry, _, digest in about if entry.erasure}
    last = list(by_fingerprint.values()) or [digest for digest in removed if digest in erased] or removed
    return list(dict.fromkeys(last)), [digest for digest in dict.fromkeys(ever) if digest not in last]
