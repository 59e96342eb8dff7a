"""Results go to standard output. Progress, warnings and errors go to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

# Names in attestations and a model's replies are other people's text: they must not drive a terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Replace the characters that could drive a terminal."""
    return _UNPRINTABLE.sub("\ufffd", str(text))


def say(text: object = "", end: str = "\n") -> None:
    """Print a result."""
    print(printable(text), end=end, flush=True)


def note(text: object) -> None:
    """Print something that is no part of the result."""
    print(printable(text), file=sys.stderr, flush=True)


def warn(problem: object) -> None:
    note(f"warning: {problem}")


def consents(question: str) -> bool:
    """Ask a yes-or-no question on the terminal itself, since standard input may have carried a token."""
    if not sys.stderr.isatty():
        return False
    try:
        with open("/dev/tty") as terminal:  # noqa: PTH123
            print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
            return terminal.readline().strip().lower() in ("y", "yes")
    except OSError:
        return False


def emit_json(value: object) -> None:
    def spell(other: object) -> str:
        return other.isoformat(timespec="seconds") if isinstance(other, datetime) else str(other)

    print(json.dumps(value, indent=2, default=spell), flush=True)


def report(as_json: bool, value: object, text: str) -> None:
    """Print a result: `value` as JSON, or else `text`."""
    if as_json:
        emit_json(value)
    else:
        say(text)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Lay out aligned columns that are never wrapped or cut, so that digests can be copied and piped."""
    cells = [[re.sub(r"[\n\t]", " ", str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 tag" and "1,200 tags"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int) -> str:
    """List at most so many names, with an ellipsis for any others."""
    return ", ".join([*names[:most], "…"] if len(names) > most else names)


def when(time: datetime) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC")


def key_label(key: str, name: str | None) -> str:
    return f"{name} ({key[:12]})" if name else key[:12]


class Bar:
    """A progress bar, shown only on a terminal."""

    def __init__(self, action: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        console = Console(stderr=True)
        columns = TextColumn(action, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        self._task = self._bar.add_task(action, total=None)
        self._bar.start()

    def __call__(self, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def progress(action: str) -> Iterator[Bar]:
    bar = Bar(action)
    try:
        yield bar
    finally:
        bar.close()
