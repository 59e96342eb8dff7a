"""The command `demo`: the main job, in two processes."""

import json
import shlex
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

import typer

from kvgraft_cli.common import environment, model_options, options, output

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "How long is the probation period?"


def handbook() -> str:
    return (resources.files("kvgraft_cli") / "handbook.txt").read_text("utf-8")


def demo(model: model_options.Model = MODEL, as_json: options.Json = False) -> None:
    """Deposit a sample handbook in one process and graft it in another, in a throwaway registry."""
    commands = [
        ["deposit", "handbook.txt", "--model", model, "-t", "handbook:v1"],
        ["ask", QUESTION, "--model", model, "--context", "handbook:v1", "--check", "--max-new-tokens", "48"],
    ]
    results = {}
    with tempfile.TemporaryDirectory(prefix="kvgraft-demo-") as folder:
        document = Path(folder, "handbook.txt")
        document.write_text(handbook(), "utf-8")
        for command in commands:
            output.note(f"\n$ kvgraft {shlex.join(command)}")
            words = [str(document) if word == document.name else word for word in command]
            if as_json:
                words.append("--json")
            done = subprocess.run(
                [sys.executable, "-m", "kvgraft_cli", *words],
                env=environment.with_only_this_home(str(Path(folder, "home"))),
                stdout=subprocess.PIPE if as_json else None,
                check=False,
            )
            if done.returncode:
                raise typer.Exit(done.returncode)
            if as_json:
                results[command[0]] = json.loads(done.stdout)
    if as_json:
        output.emit_json(results)
