"""The document and model that the benchmarks share."""

import os
from importlib import resources
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def document() -> str:
    """The GPL-3 text, from where Debian keeps it or from the file that GPL3 names."""
    path = Path(os.environ.get("GPL3", "/usr/share/common-licenses/GPL-3"))
    if not path.is_file():
        raise SystemExit(f"there is no {path}: set GPL3 to a copy of the GPL-3 text")
    return path.read_text()


def handbook() -> str:
    """The sample document that the demo uses."""
    return (resources.files("kvgraft_cli") / "handbook.txt").read_text()
