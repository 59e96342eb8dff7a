"""Erasing a prompt: finding every artifact that holds it, and destroying them."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvgraft.base import files, limits
from kvgraft.connection import contents
from kvgraft.connection.connection import Connection
from kvgraft.connection.contents import Contents
from kvgraft.errors import Denied, InvalidInput, NotFound
from kvgraft.formats import log_format
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.log_format import Entry
from kvgraft.formats.reference import LIBRARY_PREFIX, Reference, one_or_more
from kvgraft.formats.schedule import TOKEN_BYTES
from kvgraft.rpc.service import pages
from kvgraft.transfer.source import Progress
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Holder:
    """An artifact that holds a prompt, or may hold part of it."""

    namespace: str
    digest: str
    tags: tuple[str, ...]
    reason: str


@dataclass(frozen=True, slots=True)
class Erasure:
    """What an erasure removed, or would remove."""

    artifacts: tuple[Holder, ...]
    kept: tuple[Holder, ...]
    """Those that are like the prompt, or could not be read. Name them too if they must go."""
    chunks: int = 0
    """What left the store, with all else that its namespaces no longer needed. Zero in a dry run."""
    chunk_bytes: int = 0
    chunks_waiting: int = 0
    """Held by uploads that are under way, or were killed. A collection destroys any that is not committed."""


def _holder(found: Contents, reason: str) -> Holder:
    return Holder(found.namespace, found.row.digest, tuple(found.row.tags), reason)


def _place(holder: Holder) -> tuple[str, str]:
    return holder.namespace, holder.digest


def _contains(tokens: bytes, run: bytes) -> bool:
    at = tokens.find(run)
    while at > 0 and at % TOKEN_BYTES:
        at = tokens.find(run, at + 1)
    return at >= 0


def _shared_tokens(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    differing = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return (length - (differing.bit_length() + 7) // 8) // TOKEN_BYTES


def _files(found: Contents) -> list[dict[str, str]]:
    """For each deposit that names any, its files' names by their digests."""
    deposits = found.artifact.claims(Deposit) if found.artifact else ()
    return [{file.digest: file.name for file in d.claim.sources} for d in deposits if d.claim.sources]


def _why_it_goes(other: Contents, named: Contents) -> str | None:
    if other.row.digest == named.row.digest:
        return "it is the same artifact"
    if other.artifact and named.artifact and other.artifact.prompt_digest == named.artifact.prompt_digest:
        return "it has the same prompt" if other.artifact.prompt_digest else None
    if other.row.kind == named.row.kind and named.data and _contains(other.data, named.data):
        return "its prompt contains that one"
    if any(ours.keys() <= theirs.keys() for ours in _files(named) for theirs in _files(other)):
        return "it was made from the same files"
    return None


def _why_it_is_alike(other: Contents, named: Contents) -> str | None:
    shared, length = _shared_tokens(other.data, named.data), named.row.tokens
    if other.row.kind == "state" and shared and (2 * shared > length or shared == other.row.tokens):
        return f"it shares the first {shared:,} of those {length:,} tokens"
    names = [{name for given in _files(each) for name in given.values()} for each in (other, named)]
    if common := names[0] & names[1]:
        return f"it was also made from a file named {min(common)}"
    return f"it could not be read: {other.problem}" if other.problem else None


def holders(
    connection: Connection, named: Sequence[Contents], namespaces: list[str], progress: Progress | None = None
) -> Erasure:
    """Those in some namespaces that hold one of the named prompts, or are like one."""
    going, kept = [], []
    for other in contents.each(connection, namespaces, progress) if named else ():
        if reason := next(filter(None, (_why_it_goes(other, each) for each in named)), None):
            going.append(_holder(other, reason))
        elif reason := next(filter(None, (_why_it_is_alike(other, each) for each in named)), None):
            kept.append(_holder(other, reason))
    return Erasure(tuple(going), tuple(kept))


def stored(connection: Connection, namespace: str, digests: Iterable[str]) -> list[Contents]:
    rows = (row for digest in digests for row in connection.listing(namespace, digest=digest))
    return list(filter(None, (contents.read(connection, namespace, row) for row in rows)))


def _history(connection: Connection, namespace: str) -> list[Entry]:
    entries = connection.log.walk(namespace, connection.log.sync(namespace)[1], 0, [])
    return [entry for entry in entries if entry.body and entry.body.artifact]


def _named(reference: Reference, history: list[Entry]) -> tuple[Sequence[str], list[str]]:
    """What a reference names, or named when it was removed, and a tag's earlier values."""
    bodies = [(entry, body, str(body.artifact)) for entry in history if (body := entry.body)]
    if reference.digest:
        found = list({digest for _, _, digest in bodies if digest.startswith(reference.digest)})
        if len(found) > 1:
            raise InvalidInput(f"several artifacts start with {reference.digest}: give more digits")
        return found, []
    tag, ever, removed = log_format.hidden(f"{reference.name}:{reference.tag}"), [], list[str]()
    values: dict[object, str] = {}
    for entry, body, digest in bodies:
        if entry.leaf.event == "tag" and log_format.hidden(body.tag) == tag:
            values[body.fingerprint], removed = digest, []
            ever.append(digest)
        elif entry.leaf.event == "untag" and log_format.hidden(body.tag) == tag:
            removed.append(values.pop(body.fingerprint, digest))
    # An erasure that is run again must name no more than it did.
    erased = {digest for entry, _, digest in bodies if entry.erasure}
    last = [*values.values()] or [digest for digest in removed if digest in erased] or removed
    return list(dict.fromkeys(last)), [digest for digest in dict.fromkeys(ever) if digest not in last]


def _require_admin(connection: Connection, namespaces: Iterable[str]) -> None:
    token = connection.service.call(pb.WhoAmIRequest(), pb.WhoAmIResponse).token
    for name in namespaces:
        if "admin" not in (token.grants.get(name), token.grants.get("*")):
            raise Denied(f"erasing needs the admin right in {name}, which the token of {token.owner} lacks")


def _refuse_libraries(going: Iterable[Holder]) -> None:
    for holder in going:
        if tag := next((tag for tag in holder.tags if tag.startswith(LIBRARY_PREFIX)), None):
            library = f"{holder.namespace}/{tag.partition(':')[0].removeprefix(LIBRARY_PREFIX)}"
            raise InvalidInput(
                f"the library {library} has this text in its index too: remove the entry or file with "
                f"`kvgraft library rm`, and then erase {holder.namespace}/{holder.digest} as well"
            )


def plan(
    connection: Connection, references: Iterable[str], all_namespaces: bool, progress: Progress | None
) -> Erasure:
    given = one_or_more(references) if isinstance(references, Iterable) else [references]
    if not given or any(map(files.is_archive, given)):
        raise InvalidInput("erase takes tags or digests, and no archive")
    parsed = [Reference.parse(text, connection.namespace) for text in given]
    readable = connection.namespaces()
    namespaces = sorted({*(r.namespace for r in parsed), *(readable if all_namespaces else ())})
    _require_admin(connection, namespaces)
    named: dict[tuple[str, str], None] = {}
    alike, history = [], {name: _history(connection, name) for name in {r.namespace for r in parsed}}
    for reference in parsed:
        current, earlier = _named(reference, history[reference.namespace])
        if not current:
            raise NotFound(f"there is no {reference} in {connection.service.address}, and there never was")
        named |= dict.fromkeys((reference.namespace, digest) for digest in current)
        alike += [
            _holder(c, f"it was once {reference}") for c in stored(connection, reference.namespace, earlier)
        ]
    # If it was removed here, a copy elsewhere still tells what its prompt is.
    copies = [
        c
        for name in sorted({*readable, *namespaces})
        for c in stored(connection, name, {d for _, d in named})
    ]
    alike += [_holder(each, "it is a copy in another namespace") for each in copies]
    prompts = {each.row.digest: each for each in copies}
    found = holders(connection, list(prompts.values()), namespaces, progress)
    _refuse_libraries(found.artifacts)
    going = {_place(holder): holder for holder in found.artifacts}
    for place in named:  # Last, so that an erasure which is cut short can find the rest again.
        tags, prompt = going.pop(place).tags if place in going else (), prompts.get(place[1])
        unknown = (
            f"it is {'damaged' if prompt else 'gone'}, so use `kvgraft grep` to find what else has its text"
        )
        going[place] = Holder(*place, tags, "it is named" if prompt and not prompt.problem else unknown)
    kept = {_place(holder): holder for holder in (*found.kept, *alike) if _place(holder) not in going}
    return Erasure(tuple(going.values()), tuple(kept.values()))


def bury(connection: Connection, namespace: str, erasure: str, digests: Sequence[str]) -> None:
    for at in range(0, len(digests), limits.ERASED):
        batch = digests[at : at + limits.ERASED]
        request = pb.EraseArtifactsRequest(namespace=namespace, id=erasure, digests=batch)
        connection.service.call(request, pb.EraseArtifactsResponse)


def destroy(connection: Connection, namespace: str, erasure: str) -> list[pb.EraseArtifactsResponse]:
    request = pb.EraseArtifactsRequest(namespace=namespace, id=erasure)
    return list(pages(connection.service, request, pb.EraseArtifactsResponse))


def carry_out(connection: Connection, planned: Erasure) -> Erasure:
    erasure, digests = secrets.token_hex(16), defaultdict(list)
    for holder in planned.artifacts:
        digests[holder.namespace].append(holder.digest)
    for namespace, theirs in digests.items():
        bury(connection, namespace, erasure, theirs)
    for namespace in digests:
        connection.log.sync(namespace)  # This home purges itself like any other.
    done = [page for namespace in digests for page in destroy(connection, namespace, erasure)]
    counted = ("chunks", "chunk_bytes", "chunks_waiting")
    counts = (sum(getattr(page, name) for page in done) for name in counted)
    return Erasure(planned.artifacts, planned.kept, *counts)


def erase(
    connection: Connection,
    what: Iterable[str] | Erasure,
    dry_run: bool,
    all_namespaces: bool,
    progress: Progress | None,
) -> Erasure:
    planned = what if isinstance(what, Erasure) else plan(connection, what, all_namespaces, progress)
    return planned if dry_run else carry_out(connection, planned)
