"""The commands that work between two registries: `copy` and `mirror`."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, KvgraftError, NotFound
from kvgraft.base import addresses, units
from kvgraft.types import Mirrored
from kvgraft_cli.artifacts.manage import report
from kvgraft_cli.common import environment, following, options, output

_FOLLOW_SECONDS = 2
_AFTER_PROBLEMS_SECONDS = 15


def _other_registry(address: str | None, token: str | None, namespace_hint: str) -> kvgraft.Registry:
    """Connect to one end of a copy. `namespace_hint` helps somebody who gave a namespace's name for it."""
    if address and "/" not in address and ":" not in address and not Path(address).is_dir():
        raise InvalidInput(
            f"for a registry, write grpcs://{address}; for a new folder, ./{address}; {namespace_hint}"
        )
    if token:
        return kvgraft.connect(address, token=token)
    if address is None or addresses.normalise(address) == kvgraft.default_address():
        return kvgraft.connect(address)
    # KVGRAFT_TOKEN is for the current registry, and must not be sent to any other.
    return kvgraft.connect(address, token="")


def copy(
    reference: options.Ref,
    source: Annotated[
        str | None, Option("--from", metavar="REGISTRY", help="Default: the current one.")
    ] = None,
    target: Annotated[
        str | None, Option("--to", metavar="REGISTRY", help="Default: the current one.")
    ] = None,
    tag: options.NewTag = None,
    fingerprint: options.OneFingerprint = "",
    plain: options.Plain = False,
    as_json: options.Json = False,
) -> None:
    """Copy an artifact between registries, with its attestations.

    Tokens come from `kvgraft login`, or from KVGRAFT_FROM_TOKEN and KVGRAFT_TO_TOKEN.
    """
    if source is None and target is None:
        raise InvalidInput("name the other registry with --to or --from; within one, use `kvgraft tag`")
    source_hint = f"for a namespace, copy {source}/NAME:TAG"
    target_hint = f"for a namespace of this registry, run `kvgraft tag REF {target}/NAME:TAG`"
    with (
        _other_registry(source, environment.copy_token("from"), source_hint) as here,
        _other_registry(target, environment.copy_token("to"), target_hint) as there,
        output.progress("Copying") as progress,
    ):
        copied = here.copy(reference, there, tag, fingerprint=fingerprint, plain=plain, progress=progress)
    report(as_json, "Copied", copied, f" to {there.address}")


def _print_round(done: Mirrored, as_json: bool, indent: int | None = None) -> None:
    for problem in done.problems:
        output.warn(problem)
    counts = {"artifact": done.artifacts, "tag": done.tags, "notice": done.notices, "signer": done.signers}
    said = ", ".join(output.counted(count, noun) for noun, count in counts.items())
    moved = f"{output.counted(done.chunks, 'chunk')}, {units.spell_size(done.chunk_bytes)}"
    text = f"Mirrored {said}; removed {done.removed:,}; moved {moved}"
    output.say(json.dumps(asdict(done), indent=indent) if as_json else text)


def _pause_after(done: Mirrored) -> float:
    return _AFTER_PROBLEMS_SECONDS if done.problems else _FOLLOW_SECONDS


def _follow(mirror_once: Callable[[], Mirrored], last: Mirrored, as_json: bool) -> NoReturn:
    """Mirror again and again, and print each round that changed something or whose problems differ."""

    def do_round() -> float:
        nonlocal last
        done = mirror_once()
        if done != Mirrored(problems=last.problems):
            _print_round(done, as_json)
        last = done
        return _pause_after(done)

    with following.exiting_on_sigterm():
        time.sleep(_pause_after(last))
        following.forever(do_round, outage_pause=_FOLLOW_SECONDS)


def mirror(
    source: Annotated[str, Argument(metavar="SOURCE", help="A registry's URL or folder.")],
    destination: Annotated[str, Argument(metavar="DESTINATION", help="Another. A folder can be new.")],
    namespaces: Annotated[
        list[str] | None,
        Option("--namespace", "-n", help="Can be repeated. Default: KVGRAFT_NAMESPACE, or default."),
    ] = None,
    all_namespaces: Annotated[bool, Option("--all-namespaces", help="Each that the source shows.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Also remove the tags, artifacts and signers that the source never had.")
    ] = False,
    follow: Annotated[bool, Option("--follow", help="Keep running, and carry over each change.")] = False,
    as_json: options.Json = False,
) -> None:
    """Make a namespace of another registry the same as this one's. It signs nothing, and can be run again.

    Tokens come from `kvgraft login`, or from KVGRAFT_FROM_TOKEN and KVGRAFT_TO_TOKEN.
    """
    if namespaces and all_namespaces:
        raise InvalidInput("give either --namespace or --all-namespaces")
    if "://" not in source and not Path(addresses.normalise(source), "catalog.db").exists():
        raise NotFound(f"there is no registry in the folder {source}; a server is grpcs://HOST:PORT")
    hint = "a namespace is chosen with -n, and keeps its name"
    with (
        _other_registry(source, environment.copy_token("from"), hint) as here,
        _other_registry(destination, environment.copy_token("to"), hint) as there,
    ):

        def mirror_once() -> Mirrored:
            names = here.namespaces.list() if all_namespaces else namespaces or ()
            with output.progress("Mirroring") as progress:
                return here.mirror(there, namespaces=names, prune=prune, progress=progress)

        done = mirror_once()
        _print_round(done, as_json, indent=None if follow else 2)
        if follow:
            _follow(mirror_once, done, as_json)
    if done.problems:
        raise KvgraftError(f"{output.counted(len(done.problems), 'thing')} could not be mirrored")
