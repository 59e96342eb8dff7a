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
RESULTS, PAGE, PLOT = DOCS / "performance.json", DOCS / "performance.md", DOCS / "first-token.png"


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


def table(rows):
    lines = ["| Figure | Median | Range | Target | Medians behind it |", "|---|---|---|---|---|"]
    for r in rows:
        unit = r["unit"] if r["unit"] == "×" else f" {r['unit']}"
        spread = f"{_number(r['low'])}–{_number(r['high'])}" if r["low"] != r["high"] else ""
        target = r["target"] + {True: ": met", False: ": **missed**", None: ""}[r["met"]]
        lines.append(f"| {r['name']} | {_number(r['median'])}{unit} | {spread} | {target} | {r['behind']} |")
    return "\n".join(lines)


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
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def write(results):
    rows = [r for group in results.values() for r in group["rows"]]
    RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    machines = {}
    for name, group in results.items():
        machines.setdefault(group["machine"], []).append(f"`{name}` ({group['rounds']} rounds)")
    about = " ".join(f"Measured on {machine}: {', '.join(groups)}." for machine, groups in machines.items())
    start, end = "<!-- make bench rewrites from here -->", "<!-- to here -->"
    before, after = PAGE.read_text().split(start)[0], PAGE.read_text().split(end)[1]
    plot = f"![Time to first token]({PLOT.name})\n\n" if any(r["seconds"] for r in rows) else ""
    PAGE.write_text(f"{before}{start}\n{plot}{table(rows)}\n\n{about}\n{end}{after}")
    if plot:
        _plot(rows)
