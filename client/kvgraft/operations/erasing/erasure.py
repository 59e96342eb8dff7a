"""An erasure: a search, the burial of what it found, and a second search that must find nothing."""

import secrets
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import tenacity

from kvgraft.base import backoff, files
from kvgraft.catalog.tombstones import DestroyedChunks
from kvgraft.connection.connection import Connection
from kvgraft.errors import IncompleteErasure, InvalidInput, KvgraftWarning, NotFound
from kvgraft.formats import marks
from kvgraft.formats.marks import Mark
from kvgraft.formats.reference import Reference, one_or_more
from kvgraft.operations.conversations import Conversations
from kvgraft.operations.erasing import naming, tombstones
from kvgraft.operations.erasing.libraries import Libraries
from kvgraft.operations.erasing.prompts import Reader
from kvgraft.operations.erasing.search import Found, Holder, Named, Search, holder_of, marks_of
from kvgraft.transfer.source import Progress

_MOST_REASONS = 3
_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Erasure:
    """What an erasure removed, or would remove."""

    artifacts: tuple[Holder, ...]
    kept: tuple[Holder, ...]
    """The artifacts that share a part of the prompt, or could not be searched. Name any that must go."""
    chunks: int = 0
    """What left the store, with all else that its namespaces no longer needed. Zero in a dry run."""
    chunk_bytes: int = 0
    chunks_waiting: int = 0
    """Chunks that running or killed uploads hold. A collection destroys any that is not committed."""
    namespaces: tuple[str, ...] = ()
    """The namespaces that are searched, and then refuse the prompt."""
    texts: tuple[str, ...] = ()
    """The texts that were given, to be searched for beside the named prompts."""


def _named(reader: Reader, digest: str, namespaces: Sequence[str]) -> Named:
    """Describe a named artifact by its prompt, from any namespace, and by an earlier erasure's marks."""
    copies = [copy for name in namespaces if (copy := reader.stored_or_removed(name, digest))]
    prompt = min(copies, key=lambda copy: bool(copy.problem), default=None)
    buried = (reader.connection.catalog.tombstones.marks(name, digest) for name in namespaces)
    kept = next((found.marks for found in buried if found.marks), ())
    return Named.of(reader, digest, prompt, kept)


def _resolve(
    connection: Connection, references: Sequence[Reference]
) -> tuple[list[tuple[str, str]], dict[tuple[str, str], str]]:
    """Find the namespace and digest of each named artifact, and those of its tag's earlier values."""
    namespaces = {reference.namespace for reference in references}
    history = {name: naming.history(connection.verifier.log, name) for name in namespaces}
    places = []
    versions: dict[tuple[str, str], str] = {}
    for reference in references:
        last, earlier = naming.resolve(reference, history[reference.namespace])
        if not last and Conversations(connection).has_turn(str(reference)):
            raise InvalidInput(
                f"{reference} is a conversation, and those are erased by their caller: use --caller"
            )
        if not last:
            raise NotFound(f"there is no {reference} in {connection.catalog.address}, and there never was")
        places += [(reference.namespace, digest) for digest in last]
        versions |= {(reference.namespace, digest): str(reference) for digest in earlier}
    return list(dict.fromkeys(places)), versions


def _plan(
    reader: Reader,
    references: Iterable[str],
    texts: tuple[str, ...],
    all_namespaces: bool,
    progress: Progress | None,
) -> Erasure:
    """Search for all that must go with the named artifacts. It changes nothing."""
    connection = reader.connection
    given = one_or_more(references) if isinstance(references, Iterable) else [references]
    if not given or any(map(files.is_archive, given)):
        raise InvalidInput("erase takes tags or digests, and no archive")
    parsed = [Reference.parse(text, connection.namespace) for text in given]
    readable = connection.readable_namespaces()
    namespaces = sorted({*(each.namespace for each in parsed), *(readable if all_namespaces else ())})
    others = sorted(set(readable) - set(namespaces))
    tombstones.require_admin(connection, namespaces, "erasing")

    places, versions = _resolve(connection, parsed)
    digests = list(dict.fromkeys(digest for _, digest in places))
    named = [_named(reader, digest, [*namespaces, *others]) for digest in digests]
    found = Search(reader, named, texts, versions).run(namespaces, progress)
    Libraries(reader).refuse_if_used(found.going)

    going = {(holder.namespace, holder.digest): holder for holder in found.going}
    # Last, so that an erasure which is cut short can find the rest again.
    for place in places:
        tags = going.pop(place).tags if place in going else ()
        going[place] = Holder(*place, tags, "it is named", "named")
    copies = [copy for name in others for digest in digests if (copy := reader.stored(name, digest))]
    kept = [*found.kept, *(holder_of(copy, "it is a copy in another namespace", "all") for copy in copies)]
    return Erasure(tuple(going.values()), tuple(kept), namespaces=tuple(namespaces), texts=texts)


def _outlast_uploads(
    connection: Connection, namespace: str, erasure: str, held: int
) -> list[DestroyedChunks]:
    """Wait for the uploads that hold chunks, since nothing tells whether those are of the erased prompt."""
    warnings.warn(
        f"waiting for unfinished uploads to {namespace}, which hold {held:,} chunks. One whose client was "
        "killed lapses after the registry's --lease. It is safe to interrupt this and run "
        "`kvgraft erase` later.",
        KvgraftWarning,
        stacklevel=1,
    )
    done: list[DestroyedChunks] = []

    def is_anything_left() -> bool:
        done.append(connection.catalog.tombstones.destroy_chunks(namespace, erasure, only_waiting=True))
        return done[-1].waiting > 0

    pauses = tenacity.wait_exponential(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
    backoff.retrying(retry=tenacity.retry_if_result(bool), wait=pauses)(is_anything_left)
    return done


def with_marks(reader: Reader, holders: Iterable[Holder]) -> dict[str, Sequence[Mark]]:
    """Return the marks of each holder's tombstone, by its digest."""
    dead: dict[str, Sequence[Mark]] = {}
    for holder in holders:
        prompt = reader.stored_or_removed(holder.namespace, holder.digest)
        dead[holder.digest] = marks_of(reader, prompt, partial=holder.holds == "part") if prompt else ()
    return dead


def why_incomplete(found: Found) -> str | None:
    """Say why a search does not show that the text is gone. Returns None if it does."""
    if found.going:
        first = found.going[0]
        return f"{first.namespace}/{first.digest:.19} still has the text: erase it too"
    reasons = Counter(holder.reason for holder in found.kept if holder.holds == "unknown")
    if not reasons:
        return None
    commonest = "; ".join(reason for reason, _ in reasons.most_common(_MOST_REASONS))
    return f"{reasons.total():,} of the other artifacts could not be searched: {commonest}"


def _carry_out(reader: Reader, planned: Erasure, wait: bool, progress: Progress | None) -> Erasure:
    """Leave the tombstones of a plan, destroy their chunks, and search again."""
    connection = reader.connection
    erasure = secrets.token_hex(16)
    namespaces = sorted({*planned.namespaces, *(holder.namespace for holder in planned.artifacts)})
    readable = list(dict.fromkeys([*namespaces, *connection.readable_namespaces()]))
    digests = dict.fromkeys(holder.digest for holder in planned.artifacts if holder.holds == "named")
    named = [_named(reader, digest, readable) for digest in digests]

    for namespace in namespaces:
        here = [h for h in planned.artifacts if h.namespace == namespace and h.digest not in digests]
        # Each namespace gets the named tombstones, or one that only wanted the prompt would learn it again.
        dead = with_marks(reader, here) | {each.digest: each.marks for each in named}
        connection.catalog.tombstones.bury(namespace, erasure, dead)
    for namespace in namespaces:
        connection.verifier.log.sync(namespace)  # This home purges itself like any other.
    done = {name: [connection.catalog.tombstones.destroy_chunks(name, erasure)] for name in namespaces}
    for namespace, rounds in done.items():
        if wait and rounds[-1].waiting:
            rounds.extend(_outlast_uploads(connection, namespace, erasure, rounds[-1].waiting))

    if why := why_incomplete(Search(reader, named, planned.texts).run(namespaces, progress)):
        raise IncompleteErasure(f"what was found is erased, but {why}. Then run `kvgraft erase` again")
    return replace(
        planned,
        chunks=sum(each.count for rounds in done.values() for each in rounds),
        chunk_bytes=sum(each.size for rounds in done.values() for each in rounds),
        chunks_waiting=sum(rounds[-1].waiting for rounds in done.values()),
    )


def _plain_texts(given: str | Iterable[str]) -> tuple[str, ...]:
    texts = one_or_more(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InvalidInput("a text to erase must be a string that is not blank")
    return tuple(map(marks.plain, texts))


def erase(
    connection: Connection,
    what: Iterable[str] | Erasure,
    *,
    text: str | Iterable[str],
    models: object,
    dry_run: bool,
    all_namespaces: bool,
    wait: bool,
    progress: Progress | None,
) -> Erasure:
    """Plan an erasure, unless `what` is a plan already, and carry it out unless it is a `dry_run`."""
    texts = _plain_texts(text)
    reader = Reader(connection, models)
    if isinstance(what, Erasure):
        planned = replace(what, texts=tuple(dict.fromkeys((*what.texts, *texts))))
    else:
        planned = _plan(reader, what, texts, all_namespaces, progress)
    return planned if dry_run else _carry_out(reader, planned, wait, progress)
