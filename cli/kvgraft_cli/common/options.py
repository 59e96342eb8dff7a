"""Options that several commands share."""

import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from datetime import UTC, datetime
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft.base import units
from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft.formats.schedule import DEFAULT_STEP
from kvgraft_cli.common import output

if TYPE_CHECKING:
    from kvgraft_worker import Worker

_MODEL = "Model"
_MOST_COMPLETED = 1000


def tags(incomplete: str) -> list[str]:
    """For shell completion, which must never print an error."""
    namespace, slash, _ = incomplete.rpartition("/")
    with suppress(KvgraftError), kvgraft.connect(namespace=namespace or None) as registry:
        rows = islice(registry.artifacts(), _MOST_COMPLETED)
        return sorted({namespace + slash + tag for row in rows for tag in row.tags})
    return []


Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Ref = Annotated[
    str, Argument(metavar="REF", help="name:tag, namespace/name:tag or sha256:…", autocompletion=tags)
]
RefOrArchive = Annotated[
    str, Argument(metavar="REF_OR_ARCHIVE", help="A reference, or a .kvg file.", autocompletion=tags)
]
NewTag = Annotated[str | None, Option("--tag", "-t", metavar="REF", help="Name it, as name:tag.")]
OneFingerprint = Annotated[
    str,
    Option("--fingerprint", help="Only the tag's artifact whose fingerprint starts so.", show_default=False),
]
Namespace = Annotated[str | None, Option("--namespace", "-n", help="Default: KVGRAFT_NAMESPACE, or default.")]
Database = Annotated[
    str | None,
    Option(
        envvar="KVGRAFT_DATABASE",
        metavar="URL",
        help="postgresql://… or an SQLite file. Default: the embedded one.",
    ),
]
Encoding = Annotated[str | None, Option(help="The files' encoding, if not UTF-8 or marked by a BOM.")]

Model = Annotated[
    str,
    Option(
        "--model",
        "-m",
        envvar="KVGRAFT_MODEL",
        help="A hub name, a folder or a GGUF file.",
        show_default=False,
        rich_help_panel=_MODEL,
    ),
]
Revision = Annotated[str | None, Option(help="A hub branch, tag or commit.", rich_help_panel=_MODEL)]
Adapter = Annotated[str | None, Option(help="A PEFT adapter's hub name or folder.", rich_help_panel=_MODEL)]
Dtype = Annotated[
    str | None,
    Option(
        help="float32, bfloat16 or float16. Default: the model's own on CUDA, else float32.",
        rich_help_panel=_MODEL,
    ),
]
Device = Annotated[
    str | None,
    Option(
        help="cpu, cuda, cuda:N, mps, or auto for all GPUs. Default: cuda, else cpu. For GGUF: cpu or gpu.",
        rich_help_panel=_MODEL,
    ),
]
Threads = Annotated[
    int | None, Option(min=1, help="CPU threads. They change the bits.", rich_help_panel=_MODEL)
]
Attention = Annotated[
    str | None,
    Option(
        help="The attention implementation, such as eager. For GGUF: flash or standard.",
        rich_help_panel=_MODEL,
    ),
]
Step = Annotated[
    int | None,
    Option(
        min=1, help=f"The most tokens in one forward pass. Default: {DEFAULT_STEP}.", rich_help_panel=_MODEL
    ),
]


@dataclass(frozen=True, slots=True)
class ModelChoice:
    model: Model
    revision: Revision = None
    adapter: Adapter = None
    dtype: Dtype = None
    device: Device = None
    threads: Threads = None
    attention: Attention = None
    step: Step = None

    def load(self, registry: kvgraft.Registry, reserve: int = 0) -> "Worker":
        from kvgraft_worker import Worker
        from kvgraft_worker.engines import llama

        _announce(self.model)
        if llama.is_gguf(self.model):
            return self._load_gguf(registry)
        return Worker.from_pretrained(
            self.model,
            revision=self.revision,
            adapter=self.adapter,
            dtype=self.dtype,
            device=self.device,
            threads=self.threads,
            attention=self.attention,
            reserve=reserve,
            step=self.step or DEFAULT_STEP,
            registry=registry,
        )

    def load_shape(self, registry: kvgraft.Registry) -> "Worker":
        from kvgraft_worker import bench
        from kvgraft_worker.engines.transformers import Request

        _announce(self.model)
        settings = self.revision, self.adapter, self.dtype, self.device, self.threads, self.attention
        return bench.with_random_weights(
            Request(self.model, *settings, 0), registry, self.step or DEFAULT_STEP
        )

    def _refuse(self, names: Sequence[str], why: str) -> None:
        if given := [name for name in names if getattr(self, name) is not None]:
            raise InvalidInput(f"--{given[0]} {why}")

    def _load_gguf(self, registry: kvgraft.Registry) -> "Worker":
        from kvgraft_worker import Worker

        self._refuse(("revision", "adapter", "dtype"), "does not go with a GGUF file")
        if self.attention not in (None, "flash", "standard"):
            raise InvalidInput(f"with a GGUF file, --attention is flash or standard, not {self.attention!r}")
        return Worker.from_llama_cpp(
            self.model,
            device=self.device,
            threads=self.threads,
            flash_attention=self.attention == "flash",
            step=self.step or DEFAULT_STEP,
            registry=registry,
        )


class Engine(StrEnum):
    TRANSFORMERS = "transformers"
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"


@dataclass(frozen=True, slots=True)
class EngineChoice(ModelChoice):
    """For the commands that graft nothing, and so can also run vLLM."""

    model: Model = ""
    engine: Annotated[
        Engine | None,
        Option(help="Default: llama.cpp for a GGUF file, else transformers.", rich_help_panel=_MODEL),
    ] = None
    engine_config: Annotated[
        str | None,
        Option(metavar="FILE", help="The file that `vllm serve --config` reads.", rich_help_panel=_MODEL),
    ] = None

    def __post_init__(self) -> None:
        if self.engine_config is not None and self.engine != Engine.VLLM:
            raise InvalidInput("--engine-config goes with --engine vllm")
        if not self.model and not self.engine_config:
            raise InvalidInput("name a model with --model, or KVGRAFT_MODEL")

    def load(self, registry: kvgraft.Registry, reserve: int = 0) -> "Worker":
        from kvgraft_worker import Worker
        from kvgraft_worker.engines import llama

        if self.engine == Engine.VLLM:
            flags = ("revision", "adapter", "dtype", "device", "threads", "attention")
            self._refuse(flags, "does not go with vLLM, which takes its settings from --engine-config")
            _announce(self.model or "vLLM")
            return Worker.from_vllm(self.engine_config, model=self.model, registry=registry, step=self.step)
        if self.engine and (self.engine == Engine.LLAMA_CPP) != llama.is_gguf(self.model):
            raise InvalidInput("llama.cpp takes a GGUF file, and transformers a hub name or a folder")
        return ModelChoice.load(self, registry, reserve)


def _announce(model: str) -> None:
    # The libraries' own bars and advice would bury our one line.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    else:
        output.note(f"Loading {model}")
    logging.getLogger("httpx").setLevel(logging.WARNING)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of a command's dataclass parameters, so that shared options are written once."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        made = {name: group(**{f: given.pop(f) for f in members[name]}) for name, group in groups.items()}  # type: ignore[operator]
        command(**given, **made)

    flat = [p for name, p in own.items() if name not in groups]
    flat += [p for group in members.values() for p in group.values()]
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def moment(given: str, flag: str) -> datetime:
    """An ISO 8601 date or time, in UTC unless it says otherwise, or an age such as 7d."""
    with suppress(InvalidInput):
        return datetime.now(UTC) - units.duration(given, flag)
    try:
        parsed = datetime.fromisoformat(given.strip().removesuffix(" UTC"))
    except ValueError:
        raise InvalidInput(
            f"{flag} takes a time such as 2026-01-31, 2026-01-31T14:00 or 7d, not {given!r:.60}"
        ) from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC)
