"""All that programs may rely on, a fact a line. `make promise` adds to surface.txt, and drops nothing.

The facts are read from the code, so that a test sees one go. shown.py checks that the docs show each.
"""

import ast
import inspect
import json
import re
from pathlib import Path

import typer

import kvgraft
import kvgraft_worker
from kvgraft.v1 import registry_pb2
from kvgraft_cli import main
from kvgraft_cli.common import model_options
from kvgraft_registry.server.metrics import RegistryMetrics
from kvgraft_worker import engine_api, library
from kvgraft_worker.engines.vllm.grafting import metric_names
from kvgraft_worker.engines.vllm.options import ConnectorOptions
from kvgraft_worker.serving.metrics import ModelServerMetrics

MODULES = (kvgraft, kvgraft.types, kvgraft_worker, library)
PROMISED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]

# Shared between kvgraft's own packages, and so left out of the promise and of docs/reference.
_INTERNAL = {
    "Artifact": {"chunks", "claims", "received", "state"},
    "Fingerprint": {"distance", "nearest", "settings"},
    "MissReason": {"of"},
    "Prompt": {"all_facts", "caller", "deferred_sequel", "facts", "why_unshared", "with_facts"},
    "Depositor": {"looking_in"},
    "Worker": {"looking_in"},
    "Sandbox": {"require"},
}
MADE_BY_USERS = {"Cache", "CommandVerifier", "Corpus", "Keys", "Library", "Problem", "Sandbox"}
# Helm's own, which it passes to every subchart. The schema must accept it, and the chart does not read it.
_NOT_OURS = {"chart value global"}
_SET_AS_MADE = {
    "Artifact": ["digest"],
    "Fingerprint": ["digest"],
    "Depositor": ["registry"],
    "Worker": ["registry"],
}


def _parameters(name, function):
    for place, p in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name} takes {'*' if p.kind == p.VAR_POSITIONAL else '**'}"
            continue
        if p.kind == p.POSITIONAL_ONLY:
            yield f"{name} takes an argument at {place}"
            continue
        yield f"{name} takes {p.name}" + (f" at {place}" if p.kind != p.KEYWORD_ONLY else "")
        yield f"{name} {'needs' if p.default is p.empty else 'can do without'} {p.name}"


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvgraft")]
    names = {
        name for base in ours for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"
    }
    return names.union(_SET_AS_MADE.get(kind.__name__, ())) - _INTERNAL.get(kind.__name__, set())


def _python(module, name):
    found, full = getattr(module, name), f"{module.__name__}.{name}"
    yield full
    if inspect.isfunction(found) or name in MADE_BY_USERS:
        yield from _parameters(full, found)
    if isinstance(found, type) and issubclass(found, Exception):
        yield from (f"{full} is a {base.__name__}" for base in found.__mro__[1:-2])
        yield from [f"{full} exits with {found.exit_code}"] if hasattr(found, "exit_code") else []
    elif isinstance(found, type):
        for member in members(found):
            yield f"{full}.{member}"
            if callable(getattr(found, member, None)):
                yield from _parameters(f"{full}.{member}", getattr(found, member))


def _command(name, command):
    yield name
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        words = [f"argument {arguments.index(p)}"] if p in arguments else [*p.opts, *p.secondary_opts]
        yield from (f"{name} takes {word}" for word in words + [f"${p.envvar}"] * bool(p.envvar))
        yield f"{name} {'needs' if p.required else 'can do without'} {words[0]}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


def _values(name, schema):
    for key, inner in schema.get("properties", {}).items():
        yield f"{name}{key}"
        yield from _values(f"{name}{key}.", inner)


def _generated():
    module, described = registry_pb2.__name__, registry_pb2.DESCRIPTOR
    for name, message in described.message_types_by_name.items():
        yield f"{module}.{getattr(registry_pb2, name).__name__}"
        yield from (f"{module}.{name}.{field.name} is field {field.number}" for field in message.fields)
    for service in described.services_by_name.values():
        yield from (f"rpc {method.full_name}" for method in service.methods)


def _connector():
    """Read and not imported, since that needs vLLM. tests/engines starts real servers with this path."""
    source = (ROOT / "worker/kvgraft_worker/vllm/connector.py").read_text()
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign) and statement.targets[0].id == "__all__":
            yield from (f"kvgraft_worker.vllm.connector.{name}" for name in ast.literal_eval(statement.value))
    yield from (f"connector option {name}" for name in inspect.signature(ConnectorOptions).parameters)
    yield from (f"metric {metric_names.PREFIX}{name}" for name in metric_names.PLAIN)
    for name, (_, reasons) in metric_names.BY_REASON.items():
        yield from (f"metric {metric_names.PREFIX}{name} has the reason {reason}" for reason in reasons)


def _variables():
    for package in ("client", "registry", "worker", "cli"):
        for path in (ROOT / package).rglob("*.py"):
            yield from (
                f"variable {name}" for name in re.findall(r'"(KVGRAFT_[A-Z0-9_]+)"', path.read_text())
            )


def current():
    lines = {line for m in MODULES for name in m.__all__ for line in _python(m, name)}
    lines.update(_command("$ kvgraft", typer.main.get_command(main.build_app())))
    lines.update(f"engine {engine}" for engine in model_options.EngineName)
    lines.update(f"{engine_api.__name__}.{name}" for name in engine_api.__all__)
    lines.update(_generated(), _connector(), _variables())
    lines.update(
        f"metric {m.name}" for m in RegistryMetrics()._registry.collect() if m.name.startswith("kvgraft")
    )
    served = ModelServerMetrics(int, int).registry.collect()
    lines.update(f"metric {m.name}" for m in served if m.name.startswith("kvgraft"))
    lines.update(_values("chart value ", json.loads((ROOT / "helm/kvgraft/values.schema.json").read_text())))
    return lines - _NOT_OURS


def promised():
    return set(PROMISED.read_text().splitlines()) if PROMISED.exists() else set()


def broken(before, now):
    """What has gone, and what has become necessary in something that was promised without it."""
    gone = {line for line in before - now if " needs " not in line}
    return gone | {
        line for line in now - before if " needs " in line and line.partition(" needs ")[0] in before
    }


if __name__ == "__main__":
    if lost := broken(promised(), current()):
        raise SystemExit("\n".join(["This would break programs:", *sorted(lost)]))
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | current())))
