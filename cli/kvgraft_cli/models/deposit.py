"""The commands `deposit` and `fingerprint`."""

import os
import sys
import time
from typing import Annotated

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import units
from kvgraft_cli.common import documents, model_options, options, output
from kvgraft_cli.models import shards


def _warn_of_other_prompts(registry: kvgraft.Registry, tag: str, artifact: kvgraft.Artifact) -> None:
    for other in registry.inspect(tag):
        if other.prompt_digest not in (None, artifact.prompt_digest):
            machine = other.fingerprint.digest.hex[:12]
            output.note(
                f"warning: {tag} still holds another prompt for the fingerprint {machine}: "
                f"deposit it there too, or run `kvgraft rm {tag} --fingerprint {machine}`"
            )


@options.grouped
def deposit(
    choice: model_options.EngineChoice,
    files: Annotated[
        list[str] | None, Argument(metavar="FILE…", help="Text files or folders. - is standard input.")
    ] = None,
    tag: options.NewTag = None,
    raw: Annotated[bool, Option("--raw", help="No chat template: each file is one segment.")] = False,
    request: Annotated[
        str | None, Option(metavar="FILE", help="An OpenAI chat request: deposit all before its question.")
    ] = None,
    origin: Annotated[
        str | None, Option("--from", metavar="REF", help="Deposit this artifact's tokens for this machine.")
    ] = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Deposit each file by itself, and only share I, from 0, of N shares."),
    ] = None,
    encoding: options.Encoding = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Compute a document's KV state, sign it and store it."""
    if shard is not None:
        if not files or request is not None or origin is not None:
            raise InvalidInput("--shard goes with files and folders, not with --request or --from")
        if tag and ":" in tag:
            raise InvalidInput(
                "with --shard, -t takes a name without a tag: each file's path becomes its tag"
            )
        chosen = shards.files(files, shards.Shard.parse(shard))
        with kvgraft.connect(namespace=namespace) as registry:
            registry.require_write(tag)
            return shards.deposit(choice.load(registry), chosen, tag, encoding, raw, as_json)

    given = [bool(files), request is not None, origin is not None]
    if not any(given) and not sys.stdin.isatty():
        files = [documents.STANDARD_INPUT]
    elif sum(given) != 1:
        raise InvalidInput("give one of: files, --request FILE, or --from REF")
    if raw and not files:
        raise InvalidInput("--raw goes with files, not with --request or --from")

    if request is not None and os.path.isdir(request):  # noqa: PTH112
        raise InvalidInput(f"--request takes one JSON file, and {request} is a folder")

    with kvgraft.connect(namespace=namespace) as registry:
        # All that can be wrong with the input is found before the slow loading of a model.
        if tag is not None or origin is None:
            registry.require_write(tag)
        if origin is not None:
            registry.inspect(origin)
        read = documents.read([request] if request is not None else files or [], encoding)
        chat = documents.parse_request(read[0]) if request else {"messages": documents.as_messages(read)}

        worker = choice.load(registry)
        started = time.perf_counter()
        with output.progress("Depositing") as progress:
            if origin is not None:
                artifact = worker.rebuild(origin, tag, progress=progress)
            else:
                prompt = documents.as_segments(read) if raw else worker.chat(**chat)
                artifact = worker.deposit(prompt, tag, sources=documents.sources(read), progress=progress)
        seconds = time.perf_counter() - started
        if tag is not None:
            _warn_of_other_prompts(registry, tag, artifact)

    facts = {
        "digest": artifact.digest,
        "tokens": artifact.tokens,
        "size": artifact.size,
        "fingerprint": artifact.fingerprint.digest,
        "seconds": round(seconds, 3),
    }
    tokens, size = output.counted(artifact.tokens, "token"), units.spell_size(artifact.size)
    summary = f"{tokens}, {size} of state, in {seconds:.1f} s"
    name = tag or origin
    output.report(as_json, facts, f"Deposited {f'{name}: ' if name else ''}{summary}\n{artifact.digest}")


@options.grouped
def fingerprint(
    choice: model_options.EngineChoice,
    as_json: options.Json = False,
) -> None:
    """Show everything that decides this machine's bits for a model."""
    with kvgraft.connect() as registry:
        found = choice.load(registry).fingerprint
    text = output.table([("fingerprint", found.digest), *found.items()])
    output.report(as_json, {"digest": found.digest, "fields": dict(found)}, text)
