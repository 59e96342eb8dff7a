"""Finding the stored prompts that contain a text."""

from collections.abc import Sequence
from dataclasses import dataclass

import kvgraft
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats import marks
from kvgraft.formats.reference import DEFAULT_NAMESPACE
from kvgraft.operations.erasing.prompts import Reader
from kvgraft.transfer.source import Progress
from kvgraft_worker.depositor import Depositor

_AROUND = 30


@dataclass(frozen=True, slots=True)
class Occurrence:
    """An artifact that contains a text, or that could not be searched."""

    namespace: str
    digest: str
    tags: tuple[str, ...]
    excerpt: str | None
    """The first place that has it, with a little on each side."""
    problem: str | None
    """Why it could not be searched."""


def find_text(
    registry: kvgraft.Registry,
    text: str,
    /,
    *,
    models: str | Depositor | Sequence[str | Depositor] = (),
    ignore_case: bool = False,
    all_namespaces: bool = False,
    progress: Progress | None = None,
) -> list[Occurrence]:
    """The artifacts whose prompt or data contains a text, and those that could not be searched.

    Any run of spaces and line ends matches any other. The text never leaves this machine. `models` gives
    the tokenizers that this machine cannot find by itself.
    """
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput("give a text to search for")
    fold = str.casefold if ignore_case else str
    wanted = fold(marks.plain(text))
    connection = registry.connection
    reader = Reader(connection, models)
    namespaces = connection.readable_namespaces() if all_namespaces else [connection.namespace]
    if not all_namespaces and connection.namespace != DEFAULT_NAMESPACE:
        is_empty = not next(connection.catalog.artifacts.listing(connection.namespace, page_size=1), None)
        if is_empty and connection.namespace not in connection.catalog.artifacts.namespaces():
            raise NotFound(f"there is no namespace {connection.namespace}: see `kvgraft namespace ls`")
    occurrences = []
    for prompt in reader.each(namespaces, progress):
        where = prompt.namespace, prompt.digest, prompt.tags
        wholes = [fold(whole) for whole in reader.texts(prompt)]
        if not wholes:
            occurrences.append(Occurrence(*where, None, prompt.problem or prompt.missing_tokenizer))
        elif whole := next((whole for whole in wholes if wanted in whole), None):
            at = whole.index(wanted)
            excerpt = whole[max(at - _AROUND, 0) : at + len(wanted) + _AROUND]
            occurrences.append(Occurrence(*where, excerpt, None))
    return occurrences
