"""Rows of results, and how they are shown."""

import json
import os
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from kvgraft_worker.bench import Figure

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = DOCS / "performance.json"
PAGE = DOCS / "performance.md"
PLOT = DOCS / "first-token.png"

HEADLINES = {
    "First token: fresh ÷ graft from gRPC and MinIO, empty cache": (
        "First token from a registry and its bucket",
        "sooner than computing",
    ),
    "First token: fresh ÷ graft from the local cache on disk, every chunk hashed": (
        "First token from the local cache on disk",
        "sooner than computing",
    ),
    "First token: fresh ÷ graft from the memory tier, copied": (
        "First token from memory",
        "sooner than computing",
    ),
    "`vllm serve`, first token: cold ÷ a hit from gRPC and MinIO": (
        "First token in vLLM, from a registry and its bucket",
        "sooner than computing",
    ),
    "A miss through the worker ÷ stepped prefill": ("A miss", "the time of a prefill in steps"),
    "Deposit ÷ one-pass prefill": ("A deposit", "the time of a prefill in one pass"),
}
"""The rows that open the page, by name. Each has what it measures, and the words that follow its ratio."""

_BLOCK = re.compile(r"(?s)(<!-- make bench writes: ([\w ]+) -->\n).*?(<!-- to here -->)")
"""A table of the page. Its first comment says `headlines`, or names the groups whose rows it holds."""


def row(name, samples, unit="×", *, at_least=None, at_most=None, behind="", seconds=None):
    """`behind` gives the measurements behind a ratio. Rows with `seconds` are plotted."""
    figure = Figure.of([float(sample) for sample in samples])
    target = f"≥ {at_least:g}" if at_least else f"≤ {at_most:g}" if at_most else ""
    met = figure.median >= at_least if at_least else figure.median <= at_most if at_most else None
    facts = {"name": name, **asdict(figure), "unit": unit, "target": target, "met": met, "behind": behind}
    return facts | {"seconds": seconds}


def ratio(name, above, below, unit="s", **options):
    behind = f"{_number(Figure.of(above).median)} ÷ {_number(Figure.of(below).median)} {unit}"
    return row(name, [a / b for a, b in zip(above, below, strict=True)], behind=behind, **options)


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}; {versions}"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 or value < 1 else f"{value:.3f}"


def _range(result):
    if result["low"] == result["high"]:
        return ""
    return f"{_number(result['low'])}–{_number(result['high'])}"


def _target(result):
    if result["met"] is None:
        return ""
    verdict = "met" if result["met"] else "**missed**"
    return f"{result['target']}: {verdict}"


def _markdown_table(headings, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    lines.insert(1, "|" + "---|" * len(headings))
    return "\n".join(lines)


def table(rows):
    """Return rows of results as a Markdown table."""
    cells = []
    for result in rows:
        unit = "×" if result["unit"] == "×" else f" {result['unit']}"
        median = _number(result["median"]) + unit
        cells.append([result["name"], median, _range(result), _target(result), result["behind"]])
    return _markdown_table(["Figure", "Median", "Range", "Target", "Medians behind it"], cells)


def _headline_table(results):
    by_name = {result["name"]: (result, group) for group in results.values() for result in group["rows"]}
    cells = []
    for name, (what, comparison) in HEADLINES.items():
        result, group = by_name[name]
        median = f"**{result['median']:.3g}×** {comparison}"
        processor = group["machine"].partition(";")[0].replace("(R)", "")
        cells.append([what, median, result["behind"], _range(result), _target(result), processor])
    return _markdown_table(["What", "Median", "Times", "Range", "Target", "Processor"], cells)


def _subject_table(results, group_names):
    """Return the groups' rows that are not headlines, and a line that says where they were measured."""
    rows = []
    groups_by_machine = {}
    for name in group_names:
        group = results[name]
        rows += [result for result in group["rows"] if result["name"] not in HEADLINES]
        groups_by_machine.setdefault(group["machine"], []).append(f"`{name}` ({group['rounds']} rounds)")
    about = [f"Measured on {where}: {', '.join(groups)}." for where, groups in groups_by_machine.items()]
    return "\n".join([table(rows), "", *about])


def page(results):
    """Return the text of performance.md, with each of its tables made from `results`."""

    def fill(block):
        opening, names, closing = block.groups()
        content = _headline_table(results) if names == "headlines" else _subject_table(results, names.split())
        return f"{opening}{content}\n{closing}"

    return _BLOCK.sub(fill, PAGE.read_text())


def _plot(rows):
    from matplotlib.figure import Figure as Plot

    bars = [pair for r in rows for pair in (r["seconds"] or {}).items()][::-1]
    plot = Plot(figsize=(7.5, 0.9 + 0.42 * len(bars)), layout="constrained")
    axes = plot.subplots()
    colours = ["#8a8f98" if label.startswith("Fresh") else "#2563a8" for label, _ in bars]
    drawn = axes.barh(*zip(*bars, strict=True), color=colours)
    axes.bar_label(drawn, [f"{value:.3g} s" for _, value in bars], padding=4)
    axes.set(xlim=(0, 1.12 * max(value for _, value in bars)), xticks=[])
    axes.set_title("Time to first token: SmolLM2-135M, 7,658 tokens, CPU", loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    plot.savefig(PLOT, dpi=110)


def load():
    """Return the stored results, by group."""
    return json.loads(RESULTS.read_text())


def write(results):
    """Store the results, and rewrite the page's tables and the plot from them."""
    RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    PAGE.write_text(page(results))
    _plot([result for group in results.values() for result in group["rows"]])
