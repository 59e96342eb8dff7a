"""The options that the `library` commands share, and opening a library with them."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import units
from kvgraft_cli.common import model_options
from kvgraft_worker.library import CommandVerifier, Library, Sandbox, Verifier

_PROGRAMS = "Running programs"

Name = Annotated[str, Option("--library", "-l", envvar="KVGRAFT_LIBRARY", help="[namespace/]name")]
File = Annotated[str, Argument(metavar="FILE", help="JSON Lines, JSON or CSV.")]
Reply = Annotated[int, Option(min=1, help="The longest reply of the plain model, or from a page.")]


@dataclass(frozen=True, slots=True)
class Which:
    library: Name = "default"
    embedder: Annotated[
        str | None,
        Option(help="An ONNX encoder's hub name or folder. Default: the library's own, or MiniLM."),
    ] = None


@dataclass(frozen=True, slots=True)
class Readers:
    judge: Annotated[
        str | None, Option(metavar="MODEL", help="The entailment model that matches by meaning.")
    ] = None
    reranker: Annotated[str | None, Option(metavar="MODEL", help="The cross-encoder that ranks pages.")] = (
        None
    )


@dataclass(frozen=True, slots=True)
class Limits:
    time_limit: Annotated[float, Option(help="Seconds for each run.", rich_help_panel=_PROGRAMS)] = 10
    memory_limit: Annotated[str, Option(help="Memory for each run.", rich_help_panel=_PROGRAMS)] = "1GiB"
    no_sandbox: Annotated[
        bool, Option("--no-sandbox", help="Run programs with all your rights.", rich_help_panel=_PROGRAMS)
    ] = False

    def sandbox(self) -> Sandbox:
        memory = units.size(self.memory_limit, "--memory-limit")
        return Sandbox(seconds=self.time_limit, memory=memory, isolated=not self.no_sandbox)


@dataclass(frozen=True, slots=True)
class Checks:
    verifier: Annotated[
        list[str] | None,
        Option(metavar="MODULE:NAME", help="A verifier of your own.", rich_help_panel=_PROGRAMS),
    ] = None
    test_command: Annotated[
        str | None, Option(help="A command that must succeed beside solution.py.", rich_help_panel=_PROGRAMS)
    ] = None
    test_folder: Annotated[
        str | None, Option(help="Files that the command needs.", rich_help_panel=_PROGRAMS)
    ] = None

    def verifiers(self) -> list[Verifier]:
        if self.test_folder and self.test_command is None:
            raise InvalidInput("--test-folder goes with --test-command")
        command = [] if self.test_command is None else [CommandVerifier(self.test_command, self.test_folder)]
        return [*map(_imported, self.verifier or ()), *command]


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    sys.path.append(os.curdir)
    try:
        found = getattr(importlib.import_module(module), name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InvalidInput(f"cannot load the verifier {path}, which must be MODULE:NAME: {error}") from None
    finally:
        sys.path.remove(os.curdir)


@contextmanager
def opened(
    which: Which,
    choice: model_options.ModelChoice | None = None,
    limits: Limits | None = None,
    checks: Checks | None = None,
    readers: Readers | None = None,
) -> Iterator[Library]:
    with kvgraft.connect() as registry:
        yield Library(
            registry,
            which.library,
            verifiers=checks.verifiers() if checks else [],
            sandbox=(limits or Limits()).sandbox(),
            embedder=which.embedder,
            load_worker=(lambda: choice.load(registry)) if choice else None,
            **(asdict(readers) if readers else {}),
        )
