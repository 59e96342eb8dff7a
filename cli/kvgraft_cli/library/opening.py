"""The options that the `library` commands share, and opening a library with them."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import units
from kvgraft_cli.common import model_options
from kvgraft_worker.library import CommandVerifier, Library, Sandbox, Verifier

if TYPE_CHECKING:
    from kvgraft_worker import Worker

_PROGRAMS = "Running programs"

Name = Annotated[str, Option("--library", "-l", envvar="KVGRAFT_LIBRARY", help="[namespace/]name")]
File = Annotated[str, Argument(metavar="FILE", help="JSON Lines, JSON or CSV.")]
Reply = Annotated[int, Option(min=1, help="The longest reply of the plain model, or from a page.")]


@dataclass(frozen=True, slots=True)
class LibraryChoice:
    """The options that choose a library."""

    library: Name = "default"
    embedder: Annotated[
        str | None,
        Option(help="An ONNX encoder's hub name or folder. Default: the library's own, or MiniLM."),
    ] = None


@dataclass(frozen=True, slots=True)
class Readers:
    """The options that choose the small models which match questions and rank pages."""

    judge: Annotated[
        str | None, Option(metavar="MODEL", help="The entailment model that matches by meaning.")
    ] = None
    reranker: Annotated[str | None, Option(metavar="MODEL", help="The cross-encoder that ranks pages.")] = (
        None
    )


@dataclass(frozen=True, slots=True)
class Limits:
    """The options that limit an entry's program."""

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
    """The options that add verifiers, which an entry's program must pass."""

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
        verifiers = [_import_verifier(path) for path in self.verifier or ()]
        if self.test_command is not None:
            verifiers.append(CommandVerifier(self.test_command, self.test_folder))
        return verifiers


def _import_verifier(path: str) -> Any:
    """Import MODULE:NAME, also from the current folder. A class is instantiated."""
    module, _, name = path.partition(":")
    sys.path.append(os.curdir)
    try:
        found = getattr(importlib.import_module(module), name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InvalidInput(f"cannot load the verifier {path}, which must be MODULE:NAME: {error}") from None
    finally:
        sys.path.remove(os.curdir)


def _first_state(registry: kvgraft.Registry, library: str) -> list[kvgraft.Artifact]:
    """Return each form in which a library stores the state of its oldest entry or page."""
    namespace, slash, name = library.rpartition("/")
    for row in registry.artifacts(f"{namespace}{slash}library.{name}"):
        if row.kind == "state" and row.tags:
            return registry.inspect(f"{namespace}{slash}{row.tags[0]}")
    return []


@contextmanager
def opened(
    which: LibraryChoice,
    choice: model_options.ModelChoice | None = None,
    limits: Limits | None = None,
    checks: Checks | None = None,
    readers: Readers | None = None,
    *,
    only_reads: bool = False,
) -> Iterator[Library]:
    """Open a library in the current registry. Its model is loaded only when it is needed."""
    with kvgraft.connect() as registry:

        def load_worker() -> "Worker":
            assert choice
            return choice.to_read(_first_state(registry, which.library) if only_reads else ()).load(registry)

        yield Library(
            registry,
            which.library,
            verifiers=checks.verifiers() if checks else [],
            sandbox=(limits or Limits()).sandbox(),
            embedder=which.embedder,
            load_worker=load_worker if choice else None,
            **(asdict(readers) if readers else {}),
        )
