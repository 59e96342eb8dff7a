"""Reading what a user wants deposited: files, folders, standard input and OpenAI requests."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvgraft import InvalidInput
from kvgraft.base import limits, text
from kvgraft.base.documents import STANDARD_INPUT, Document, read_one
from kvgraft_cli.common import output


def _read_folder(folder: Path, encoding: str | None) -> Iterator[Document]:
    count = 0
    for path in text.files_in(folder, limits.SOURCE_FILES):
        name = (folder.resolve().name / path.relative_to(folder)).as_posix()
        try:
            document = read_one(str(path), name, encoding)
        except text.BinaryFile as error:
            output.warn(f"skipping a file: {error}")
            continue
        if document.text:
            count += 1
            yield document
    if not count:
        raise InvalidInput(f"the folder {folder} has no text files")


def _read_path(path: str, encoding: str | None) -> Iterator[Document]:
    if not path:
        raise InvalidInput("a file's name is empty")
    # Unlike Path's, this answers False for a name that is too long.
    if path != STANDARD_INPUT and os.path.isdir(path):  # noqa: PTH112
        yield from _read_folder(Path(path), encoding)
        return
    document = read_one(path, Path(path).name, encoding)
    if not document.text:
        raise InvalidInput(f"{document.name if path == STANDARD_INPUT else path} is empty")
    yield document


def read(paths: Sequence[str], encoding: str | None) -> list[Document]:
    """Read files, folders and standard input, in order. None of them may be empty."""
    documents: list[Document] = []
    length = 0
    for path in paths:
        for document in _read_path(path, encoding):
            documents.append(document)
            length += len(document.text)
            limits.require_at_most(limits.TEXT_BYTES, length, "characters in all the files")
    limits.require_at_most(limits.SOURCE_FILES, len(documents), "files")
    return documents


def parse_request(document: Document) -> dict[str, Any]:
    """Parse an OpenAI chat request, and drop the question that ends it."""
    try:
        request = json.loads(document.text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{document.name} is not valid JSON: {error}") from None
    if isinstance(request, list):
        request = {"messages": request}
    if not isinstance(request, dict) or not isinstance(request.get("messages"), list):
        raise InvalidInput(f'{document.name} is not an OpenAI chat request: it has no list of "messages"')
    if "system" in request:
        raise InvalidInput(f'{document.name} has a top-level "system": make it the first of the "messages"')
    messages = list(request["messages"])
    tools = request.get("tools")
    if not tools and isinstance(request.get("functions"), list):
        tools = [{"type": "function", "function": function} for function in request["functions"]]
    while messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "user":
        messages.pop()
    if not messages and not tools:
        raise InvalidInput(
            f"{document.name} has nothing to deposit: no system prompt, tools or earlier turns"
        )
    # The fields become keyword arguments of a method, which cannot take a "self".
    rest = {name: value for name, value in request.items() if name not in ("functions", "self")}
    return rest | {"messages": messages, "tools": tools}
