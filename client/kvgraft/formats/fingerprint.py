"""Everything that decides the bits of a computation, and how two such things differ."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import FingerprintMismatch

Value: TypeAlias = str | int | bool

CANARY = "canary"
_FLAGS = {"llama.cpp": ("device", "threads", "step", "attention"), "vllm": ("engine", "step")}
_DEFAULT_FLAGS = ("device", "dtype", "threads", "step", "attention")
_PACKAGES = {"llama.cpp": "llama-cpp-python", "vllm": "vllm"}
_MOST_ROWS = 12
_ALIGNMENT = (
    "one cause is equal weights with another alignment in memory, from files whose headers differ in length: "
    "deposit and graft with --align-weights"
)


class Fingerprint(Mapping[str, Value]):
    """Named fields, and their digest. Equal fingerprints compute equal bytes."""

    def __init__(self, fields: Mapping[str, Value]) -> None:
        self._fields = dict(sorted(fields.items()))
        self.digest = Digest.of(canonical.encode(self._fields))

    def __getitem__(self, name: str) -> Value:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Fingerprint({self.digest.short})"

    def differences(self, other: "Fingerprint") -> list[str]:
        """The names of the fields that differ, those that a user can act on first."""
        names = {name for name in {*self, *other} if self.get(name) != other.get(name)}
        # These follow from other fields, and would only hide the cause.
        if "engine" in names:
            return ["engine"]
        if "dtype" in names and self.get("engine") != "vllm":
            names -= {"weights", "adapters"} if ("adapters" in self) == ("adapters" in other) else {"weights"}
        if len(names) > 1:
            names.discard(CANARY)
        return sorted(names, key=lambda name: (name.startswith("config."), name))

    def settings(self) -> dict[str, str]:
        """The command-line options that give fields their values."""
        names = _FLAGS.get(str(self.get("engine")), _DEFAULT_FLAGS)
        found = {name: str(self[name]) for name in names if name in self}
        return found | {"device": "auto"} if "device_map" in self else found

    def nearest(self, others: Iterable["Fingerprint"]) -> "Fingerprint":
        return min(others, key=self.distance)

    def distance(self, other: "Fingerprint") -> tuple[bool, int]:
        return self.get("engine") != other.get("engine"), len(self.differences(other))


def parse(data: bytes, what: str = "a fingerprint") -> Fingerprint:
    return Fingerprint(canonical.decode(data, dict[str, Value], what))


def flags(settings: Mapping[str, str]) -> str:
    return shlex.join(word for name, value in settings.items() for word in (f"--{name}", value) if word)


def _shown(value: Value | None) -> str:
    text = "(none)" if value is None else str(value)
    return text[:19] if text.startswith("sha256:") else text[:60]


def _determinism(theirs: Fingerprint) -> str:
    return (
        "with KVGRAFT_DETERMINISTIC=1" if theirs.get("deterministic") else "with KVGRAFT_DETERMINISTIC unset"
    )


def _may_be_alignment(theirs: Fingerprint, names: list[str]) -> bool:
    return names == [CANARY] and (theirs.get("engine"), theirs.get("device")) == ("transformers", "cpu")


def summarise_mismatch(theirs: Fingerprint, mine: Fingerprint) -> str:
    """One line, for a miss."""
    names = theirs.differences(mine)
    said = [f"{n} is {_shown(theirs.get(n))} there and {_shown(mine.get(n))} here" for n in names[:6]]
    said += [f"and {len(names) - 6} more"] * (len(names) > 6)
    if names == ["step"]:
        option = 'the connector option "step":' if mine.get("engine") == "vllm" else "--step"
        said.append(f"try {option} {_shown(theirs.get('step'))}")
    elif _may_be_alignment(theirs, names):
        said.append(_ALIGNMENT)
    elif "deterministic" in names and "cuda" in theirs:
        said.append(f"try {_determinism(theirs)}")
    return "; ".join(said)


def _remedies(theirs: Fingerprint, names: list[str]) -> Iterator[str]:
    if settings := {name: value for name, value in theirs.settings().items() if name in names}:
        yield flags(settings)
    for name in names:
        if name in ("torch", "engine_version") and name in theirs:
            package = name if name == "torch" else _PACKAGES.get(str(theirs.get("engine")), "transformers")
            yield f"{package} {theirs[name]}"
        elif name == "deterministic" and "cuda" in theirs:
            yield _determinism(theirs)
        elif name.startswith("env."):
            yield f"with {name[4:]}={theirs[name]}" if name in theirs else f"with {name[4:]} unset"
    if {"weights", "adapters"} & {*names}:
        yield "the model and adapters that `kvgraft inspect` names"


def mismatch(label: str, theirs: Fingerprint, mine: Fingerprint, otherwise: str = "") -> FingerprintMismatch:
    """The error for a named artifact: a table of the fields that differ, and what would mend them.

    `otherwise` says what to do where this machine could not rebuild it.
    """
    names = theirs.differences(mine)
    rows = [("", label[:40], "this machine")]
    rows += [(name, _shown(theirs.get(name)), _shown(mine.get(name))) for name in names[:_MOST_ROWS]]
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{label} was not deposited for this machine"]
    lines += [f"  {name:{first}}   {there:{second}}   {here}" for name, there, here in rows]
    if len(names) > _MOST_ROWS:
        lines.append(f"  and {len(names) - _MOST_ROWS} more fields")
    if names == [CANARY]:
        lines.append("Every declared field is equal, but a fixed probe gives other bits on this machine.")
    if _may_be_alignment(theirs, names):
        lines.append(f"{_ALIGNMENT.capitalize()}.")
    rebuild = (
        f"run `kvgraft deposit --from {shlex.quote(label)}` with the same --model to make it for this machine"
    )
    remedies, last = " and ".join(_remedies(theirs, names)), otherwise or rebuild
    lines.append(f"Try {remedies}, or {last}." if remedies else f"{last[0].upper()}{last[1:]}.")
    return FingerprintMismatch("\n".join(lines))
