"""The commands `deposit` and `fingerprint`."""

import os
import sys
import time
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import documents, units
from kvgraft_cli.common import inputs, model_options, options, output
from kvgraft_cli.models import shards


def _warn_of_other_prompts(registry: kvgraft.Registry, tag: str, artifact: kvgraft.Artifact) -> None:
    """Warn if the tag gives machines with other fingerprints another prompt than this artifact's."""
    for other in registry.inspect(tag):
        if other.prompt_digest not in (None, artifact.prompt_digest):
            machine = other.fingerprint.digest.hex[:12]
            output.warn(
                f"{tag} still holds another prompt for the fingerprint {machine}: "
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
    origins: Annotated[
        list[str] | None,
        Option("--from", metavar="REF", help="Deposit its tokens for this machine. Can be repeated."),
    ] = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Deposit each file by itself, and only share I, from 0, of N shares."),
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="With --shard: remove this share's tags whose files have gone.")
    ] = False,
    plain: options.Plain = False,
    encoding: options.Encoding = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Compute a document's KV state, sign it and store it."""
    if shard is not None:
        from kvgraft_worker import Corpus

        if not files or request is not None or origins:
            raise InvalidInput("--shard goes with files and folders, not with --request or --from")
        corpus = Corpus(files, tag, shard=shards.parse(shard), prune=prune, raw=raw, encoding=encoding)
        with kvgraft.connect(namespace=namespace) as registry:
            registry.require_write(tag)
            return shards.run(partial(corpus.deposit, choice.load_depositor(registry)), "file", as_json)
    if prune:
        raise InvalidInput("--prune goes with --shard: 0/1 is the whole corpus")
    if tag is not None and len(origins or ()) > 1:
        raise InvalidInput("-t names one artifact, so it goes with only one --from")

    given = [bool(files), request is not None, bool(origins)]
    if not any(given) and not sys.stdin.isatty():
        files = [documents.STANDARD_INPUT]
    elif given.count(True) != 1:
        raise InvalidInput("give one of: files, --request FILE, or --from REF")
    if raw and not files:
        raise InvalidInput("--raw goes with files, not with --request or --from")

    if request is not None and os.path.isdir(request):  # noqa: PTH112
        raise InvalidInput(f"--request takes one JSON file, and {request} is a folder")

    with kvgraft.connect(namespace=namespace) as registry:
        # All that can be wrong with the input is found before the slow loading of a model.
        if tag is not None or not origins:
            registry.require_write(tag)
        for origin in origins or ():
            registry.inspect(origin)
        read = inputs.read([request] if request is not None else files or [], encoding)
        chat = inputs.parse_request(read[0]) if request else {"messages": documents.as_messages(read)}

        worker = choice.load_depositor(registry)
        done = []
        for origin in origins or [""]:
            started = time.perf_counter()
            with output.progress("Depositing") as progress:
                if origins:
                    artifact = worker.rebuild(origin, tag, plain=plain, progress=progress)
                else:
                    prompt = documents.as_segments(read) if raw else worker.chat(**chat)
                    artifact = worker.deposit(prompt, tag, sources=documents.sources(read), progress=progress)
            seconds = time.perf_counter() - started
            if tag is not None:
                _warn_of_other_prompts(registry, tag, artifact)
            if not as_json:
                output.say(_describe(artifact, tag or origin, seconds))
            done.append(_facts(artifact, seconds))
    if as_json:
        output.emit_json(done[0] | {"artifacts": done} if len(done) > 1 else done[0])


def _describe(artifact: kvgraft.Artifact, name: str, seconds: float) -> str:
    label = f"{name}: " if name else ""
    tokens = output.counted(artifact.tokens, "token")
    size = units.spell_size(artifact.size)
    return f"Deposited {label}{tokens}, {size} of state, in {seconds:.1f} s\n{artifact.digest}"


def _facts(artifact: kvgraft.Artifact, seconds: float) -> dict[str, Any]:
    return {
        "digest": artifact.digest,
        "tokens": artifact.tokens,
        "size": artifact.size,
        "fingerprint": artifact.fingerprint.digest,
        "seconds": round(seconds, 3),
    }


@options.grouped
def fingerprint(
    choice: model_options.EngineChoice,
    as_json: options.Json = False,
) -> None:
    """Show everything that decides this machine's bits for a model."""
    with kvgraft.connect() as registry:
        found = choice.load_depositor(registry).fingerprint
    text = output.table([("fingerprint", found.digest), *found.items()])
    output.report(as_json, {"digest": found.digest, "fields": dict(found)}, text)
