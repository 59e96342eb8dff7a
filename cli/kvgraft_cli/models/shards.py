"""`deposit --shard`: a corpus as one artifact for each file, shared out among workers that never talk."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kvgraft import ImmutableTag, InvalidInput, KvgraftError, NotFound
from kvgraft.base import limits, text
from kvgraft.base.digest import Digest
from kvgraft_cli.common import documents, output

if TYPE_CHECKING:
    from kvgraft_worker import Worker

_MOST_FILES = 1_000_000
_PLAIN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.]*(-[A-Za-z0-9_.]+)*")


@dataclass(frozen=True, slots=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, given: str) -> Self:
        found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", given)
        if not found or int(found[1]) >= int(found[2]):
            raise InvalidInput(f"--shard is I/N with I from 0 to N-1, such as 0/4, not {given!r:.40}")
        return cls(int(found[1]), int(found[2]))

    def holds(self, name: str) -> bool:
        """By the name alone, so that a file that is added meanwhile moves no other."""
        return int(Digest.of(name.encode()).hex, 16) % self.count == self.index


def tag_of(name: str) -> str:
    """A path, with -- for each /. One that cannot be written so ends in --- and its hash."""
    parts = name.split("/")
    if all(map(_PLAIN.fullmatch, parts)) and len(plain := "--".join(parts)) <= limits.NAME_LENGTH:
        return plain
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[-100:].strip("-.") or "file"
    return f"{readable}---{Digest.of(name.encode()).hex[:16]}"


def _name(path: Path) -> str:
    return unicodedata.normalize("NFC", os.fsencode(path.as_posix()).decode(errors="replace"))


def files(paths: Sequence[str], shard: Shard) -> dict[str, Path]:
    """A shard's files, by their paths within the folder, wherever that is mounted."""
    found: dict[str, Path] = {}
    for given in paths:
        if given in ("", documents.STANDARD_INPUT):
            raise InvalidInput("--shard takes files and folders")
        if not os.path.exists(given):  # noqa: PTH110
            raise NotFound(f"there is no file or folder {given}")
        root = Path(given)
        inside = text.files_in(root, _MOST_FILES) if root.is_dir() else [root]
        if not inside:
            raise InvalidInput(f"the folder {given} has no files")
        for path in inside:
            name = _name(path.relative_to(root if root.is_dir() else root.parent))
            if found.setdefault(name, path) != path:
                raise InvalidInput(
                    f"{found[name]} and {path} would get one tag: give a folder that holds both"
                )
    return {name: path for name, path in found.items() if shard.holds(name)}


def _deposit_one(
    worker: "Worker", document: documents.Document, tag: str | None, raw: bool
) -> dict[str, Any]:
    prompt = documents.as_segments([document]) if raw else worker.chat(documents.as_messages([document]))
    stored = worker.find_deposit(prompt, tag)
    artifact = stored or worker.deposit(prompt, tag, sources=documents.sources([document]))
    status = "unchanged" if stored else "deposited"
    return {"status": status, "tag": tag, "digest": artifact.digest, "tokens": artifact.tokens}


def deposit(
    worker: "Worker",
    chosen: dict[str, Path],
    name: str | None,
    encoding: str | None,
    raw: bool,
    as_json: bool,
) -> None:
    """A file that cannot be deposited does not hold up the rest, and fails the command at the end."""
    if name and "/" not in name:
        name = f"{worker.registry.namespace}/{name}"
    results: list[dict[str, Any]] = []
    refusals: list[KvgraftError] = []
    for file, path in chosen.items():
        try:
            document = documents.read_one(str(path), file, encoding)
            result = {"status": "skipped", "reason": "it is empty"}
            if document.text:
                result = _deposit_one(worker, document, name and f"{name}:{tag_of(file)}", raw)
        except text.BinaryFile as error:
            result = {"status": "skipped", "reason": str(error)}
        except (InvalidInput, NotFound, ImmutableTag) as error:
            result = {"status": "failed", "reason": str(error)}
            refusals.append(error)
        results.append({"file": file, **result})
        output.note(f"{file}: {result['status']}: {result.get('reason') or result['digest']}")
    counts = Counter(result["status"] for result in results)
    said = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "none in this shard"
    output.report(as_json, {"counts": counts, "files": results}, f"Files: {said}")
    if refusals:
        raise InvalidInput(f"{output.counted(len(refusals), 'file')} could not be deposited")
