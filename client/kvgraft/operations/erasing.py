"""Erasing a prompt: finding every artifact that holds it, and destroying them."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kvgraft.base import files, limits
from kvgraft.connection import contents
from kvgraft.connection.connection import Connection
from kvgraft.connection.contents import Contents
from kvgraft.errors import Denied, InvalidInput, NotFound
from kvgraft.formats import log_format
from kvgraft.formats.attestation import Deposit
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


def _holder(found: Contents, reason: str) -> Holder:
    return Holder(found.namespace, found.row.digest, tuple(found.row.tags), reason)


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
    if other.row.kind == "state" and length and 2 * shared > length:
        return f"it shares the first {shared:,} of those {length:,} tokens"
    names = [{name for given in _files(each) for name in given.values()} for each in (other, named)]
    if common := names[0] & names[1]:
        return f"it was also made from a file named {min(common)}"
    return f"it could not be read: {other.problem}" if other.problem else None


def holders(
    connection: Connection, named: Sequence[Contents], namespaces: list[str], progress: Progress | None = None
) -> Erasure:
    """The named artifacts come last, so that an erasure which is cut short can find the rest again."""
    going, kept, own = [], [], {(each.namespace, each.row.digest) for each in named}
    for other in contents.each(connection, namespaces, progress) if named else ():
        if (other.namespace, other.row.digest) in own:
            continue
        if reason := next(filter(None, (_why_it_goes(other, each) for each in named)), None):
            going.append(_holder(other, reason))
        elif reason := next(filter(None, (_why_it_is_alike(other, each) for each in named)), None):
            kept.append(_holder(other, reason))
    unread = "it is named, but is damaged, so the prompts that contain it cannot be found"
    going += [_holder(each, unread if each.problem else "it is named") for each in named]
    return Erasure(tuple(going), tuple(kept))


def stored(connection: Connection, namespace: str, digests: Iterable[str]) -> list[Contents]:
    rows = (row for digest in digests for row in connection.listing(namespace, digest=digest))
    return list(filter(None, (contents.read(connection, namespace, row) for row in rows)))


def _history(connection: Connection, namespace: str) -> list[tuple[str, str]]:
    """Each artifact that the namespace has ever had, with each of its tags in their hidden form."""
    bodies = (e.body for e in connection.log.walk(namespace, connection.log.sync(namespace)[1], 0, []))
    return [(b.artifact, b.tag and log_format.hidden(b.tag)) for b in bodies if b and b.artifact]


def _named(
    connection: Connection, reference: Reference, history: list[tuple[str, str]]
) -> tuple[Sequence[str], list[str]]:
    """What a reference names, or named before it was removed, and a tag's earlier values."""
    start, tag = reference.digest, log_format.hidden(f"{reference.name}:{reference.tag}")
    ever = list({d: None for d, its in history if (d.startswith(start) if start else its == tag)})
    if not ever:
        raise NotFound(f"there is no {reference} in {connection.service.address}, and there never was")
    if reference.digest and len(ever) > 1:
        raise InvalidInput(f"several artifacts start with {reference.digest}: give more digits")
    with suppress(NotFound):
        current = ever if reference.digest else [e.subject for e in connection.tags.entries(reference)]
        return current, [digest for digest in ever if digest not in current]
    return ever, []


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
    named: dict[tuple[str, str], Contents | None] = {}
    alike, history = [], {name: _history(connection, name) for name in {r.namespace for r in parsed}}
    for reference in parsed:
        namespace = reference.namespace
        current, earlier = _named(connection, reference, history[namespace])
        named |= {(namespace, d): next(iter(stored(connection, namespace, [d])), None) for d in current}
        alike += [_holder(c, f"it was once {reference}") for c in stored(connection, namespace, earlier)]
    found = holders(connection, list(filter(None, named.values())), namespaces, progress)
    _refuse_libraries(found.artifacts)
    gone = "it was removed before, so the prompts that contain it cannot be found"
    going = [*found.artifacts, *(Holder(*where, (), gone) for where, held in named.items() if not held)]
    for other in sorted({*readable} - {*namespaces}):
        copies = stored(connection, other, dict.fromkeys(digest for _, digest in named))
        alike += [_holder(each, "it is a copy in another namespace") for each in copies]
    kept = {(holder.namespace, holder.digest): holder for holder in (*found.kept, *alike)}
    for holder in going:
        kept.pop((holder.namespace, holder.digest), None)
    return Erasure(tuple(going), tuple(kept.values()))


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
    return replace(planned, chunks=sum(p.chunks for p in done), chunk_bytes=sum(p.chunk_bytes for p in done))


def erase(
    connection: Connection,
    what: Iterable[str] | Erasure,
    dry_run: bool,
    all_namespaces: bool,
    progress: Progress | None,
) -> Erasure:
    planned = what if isinstance(what, Erasure) else plan(connection, what, all_namespaces, progress)
    return planned if dry_run else carry_out(connection, planned)
