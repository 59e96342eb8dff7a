"""Erasing at a mirror what was erased at its source, and telling which tombstones stand there."""

from collections.abc import Collection, Container, Mapping, Sequence

from kvgraft.connection.connection import Connection
from kvgraft.errors import Erased
from kvgraft.formats import log_format
from kvgraft.formats.log_format import Entry
from kvgraft.formats.marks import Mark
from kvgraft.operations.erasing import erasure, tombstones
from kvgraft.operations.erasing.libraries import Libraries
from kvgraft.operations.erasing.prompts import Reader
from kvgraft.operations.erasing.search import Found, Named, Search, marks_of


class StandingTombstones:
    """A namespace's tombstones that have not been lifted, by its log."""

    def __init__(self) -> None:
        self.erasures: dict[str, set[str]] = {}
        """The ids of the erasures that left them, by each artifact's digest."""

    def add(self, entry: Entry) -> None:
        if not (entry.body and entry.body.artifact):
            return
        if entry.erasure:
            self.erasures.setdefault(entry.body.artifact, set()).add(entry.erasure)
        elif entry.leaf.event in (log_format.LIFT, "publish"):
            self.erasures.pop(entry.body.artifact, None)


def bury(
    source: Connection,
    destination: Connection,
    namespace: str,
    erasure_id: str,
    digests: Collection[str],
    at_source: Container[str],
    versions: Mapping[tuple[str, str], str],
) -> tuple[int, list[str]]:
    """Erase artifacts at a mirror, with what its site made from their text.

    It spares what is still `at_source`, and judges `versions` as a `Search` does.
    Returns how many tombstones it left, and what it could not do.
    """
    reader = Reader(destination)
    named = []
    dead: dict[str, Sequence[Mark]] = {}
    for digest in digests:
        tombstone = source.catalog.tombstones.marks(namespace, digest)
        prompt = reader.stored_or_removed(namespace, digest)
        if tombstone.is_partial:
            dead[digest] = marks_of(reader, prompt, partial=True) if prompt else list(tombstone.marks)
        else:
            named.append(Named.of(reader, digest, prompt, list(tombstone.marks)))
            dead[digest] = named[-1].marks

    found = Search(reader, named, versions=versions).run([namespace], skip=at_source) if named else Found()
    own = []
    problems = []
    libraries = Libraries(reader)
    for holder in found.going:
        if library_tags := libraries.tags_in_use(holder):
            problems.append(f"an erased prompt stays in the destination's {library_tags[0]}")
        elif holder.digest not in dead:
            own.append(holder)
    if unknown := [each for each in found.kept if each.holds == "unknown" and each.digest not in dead]:
        problems.append(
            f"{len(unknown):,} of the destination's own artifacts could not be searched for the erased "
            f"{namespace}/{named[-1].digest:.19}: run `kvgraft erase` on it there, with --model or --text"
        )
    destination.catalog.tombstones.bury(namespace, erasure_id, erasure.with_marks(reader, own) | dead)
    return len(own) + len(dead), problems


def is_refused(source: Connection, destination: Reader, namespace: str, digest: str) -> bool:
    """Tell whether a tombstone at the mirror refuses one of the source's artifacts, such as a rebuild."""
    try:
        tombstones.check_artifact(
            destination,
            namespace,
            source.catalog.artifacts.get(namespace, digest),
            source.resolver.source(namespace),
        )
    except Erased:
        return True
    return False
