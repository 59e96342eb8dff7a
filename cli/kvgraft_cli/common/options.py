"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, KvgraftError
from kvgraft.base import units

_MOST_COMPLETED = 1000


def tags(incomplete: str) -> list[str]:
    """List tags for shell completion, which must never print an error."""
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
Plain = Annotated[
    bool, Option("--plain", help="Allow a plain copy of what comes from an encrypted namespace.")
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


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a command's dataclass parameters as an option of its own.

    So options that several commands share are written once.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        built = {}
        for name, group in groups.items():
            built[name] = group(**{member: given.pop(member) for member in members[name]})
        command(**given, **built)

    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    for group_members in members.values():
        flat.extend(group_members.values())
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def split_commas(given: list[str] | None) -> list[str]:
    """Return each value of a repeated option. Its variable lists them with commas."""
    return [value for values in given or () for value in values.split(",")]


def moment(given: str, flag: str) -> datetime:
    """Parse an ISO 8601 date or time, in UTC unless it says otherwise, or an age such as 7d."""
    with suppress(InvalidInput):
        return datetime.now(UTC) - units.duration(given, flag)
    try:
        parsed = datetime.fromisoformat(given.strip().removesuffix(" UTC"))
    except ValueError:
        raise InvalidInput(
            f"{flag} takes a time such as 2026-01-31, 2026-01-31T14:00 or 7d, not {given!r:.60}"
        ) from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC)
