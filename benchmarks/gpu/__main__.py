"""Runs the gpu tests, the exactness check and the benchmark, and writes one JSON report.

It fails if a test fails, a hash differs or a stage does not finish. A missed speed target is only reported.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import report
from benchmarks.gpu import exactness, portable, shapes, speed, tuning
from kvgraft.base import moves
from tests.support.portable_hashes import FAMILIES
from tests.support.servers import ROOT

STAGES = {
    "portable": portable.run,
    "reference": exactness.reference,
    "graft": exactness.graft,
    "speed": speed.run,
    "tuning": tuning.run,
}


class Check:
    def __init__(self, folder, tiny, seconds):
        self._folder, self._tiny, self._deadline = folder, tiny, time.monotonic() + seconds
        self.stages = {}

    def _process(self, label, arguments, home):
        """Runs with a home of its own. At the deadline it is stopped, with all that it started."""
        folder, started = self._folder / home, time.monotonic()
        folder.mkdir(exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGRAFT_")}
        environment |= {"KVGRAFT_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
        # Stock's growing cache would otherwise leave torch holding the whole card, which stages share.
        environment["KVGRAFT_GRAFT_DEADLINE"] = "off"  # Every tier is checked, even one that is too slow.
        environment.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options = dict(cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
            process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options)
            try:
                outcome = "failed" if process.wait(max(self._deadline - started, 0)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            log.seek(0)
            said = "" if outcome == "passed" else log.read()[-6000:]
        self.stages[label] = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - started, 1),
            "log": said,
        }
        print(f"{label}: {outcome} in {self.stages[label]['seconds']} s\n{said}".strip(), flush=True)

    def stage(self, stage, name, home):
        """What it had found by its end, however it ended."""
        found = self._folder / home / f"{stage}.json"
        arguments = ["benchmarks.gpu", "--stage", stage, name, "--report", found, *["--tiny"] * self._tiny]
        self._process(f"{stage}, {name}", arguments, home)
        return json.loads(found.read_text()) if found.exists() else {}

    def tests(self):
        """Without a GPU, the same tests on the simulated device."""
        chosen = ["-m", "gpu"] if torch.cuda.is_available() else ["-k", "simulated"]
        results = self._folder / "tests.xml"
        flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={results}"]
        self._process(
            "tests", ["pytest", ROOT / "tests/worker/engines/test_accelerators.py", *chosen, *flags], "tests"
        )
        counts = ElementTree.parse(results).find("testsuite").attrib if results.exists() else {}
        total, skipped, *bad = (int(counts.get(key, 0)) for key in ("tests", "skipped", "failures", "errors"))
        return {"passed": total - skipped - sum(bad), "failed": sum(bad), "skipped": skipped}

    def exactness(self, name):
        stock, ours = (self.stage(stage, name, name) for stage in ("reference", "graft"))
        expected, found = stock.pop("hashes", {}), ours.pop("hashes", {})
        equal = {
            kind: sum(map(str.__eq__, expected.get(kind, []), found.get(kind, [])))
            for kind in exactness.QUESTIONS
        }
        return stock | ours | {"equal": equal}


def _check(arguments):
    started, names, asked = time.monotonic(), (shapes.LLAMA, shapes.GEMMA), sum(exactness.QUESTIONS.values())
    with tempfile.TemporaryDirectory(prefix="kvgraft-gpu-check-") as folder, ThreadPoolExecutor(4) as pool:
        check = Check(Path(folder), arguments.tiny, arguments.seconds)
        # What is not timed shares the GPU.
        families = pool.submit(check.stage, "portable", "the listed families", "portable")
        tests, exact = (
            pool.submit(check.tests),
            dict(zip(names, pool.map(check.exactness, names), strict=True)),
        )
        families = families.result()
        tests, timings = tests.result(), check.stage("speed", shapes.LLAMA, "speed")
        finished = all(stage["outcome"] == "passed" for stage in check.stages.values())
        tuned = check.stage("tuning", shapes.LLAMA, "tuning")  # With what time is left.
    rows = [
        report.row(
            f"Equal logits in two processes, {name}",
            [sum(found["equal"].values())],
            f"of {asked}",
            at_least=asked,
        )
        for name, found in exact.items()
    ]
    sound = sum(all(held.values()) for held in families.values())
    name = "Portable families that give the committed hashes, and that a CPU grafts and replays"
    rows.insert(0, report.row(name, [sound], f"of {len(FAMILIES)}", at_least=len(FAMILIES)))
    failed = any(stage["outcome"] == "failed" for stage in check.stages.values())
    return {
        "ok": finished and not failed and tests["passed"] > 0 and all(row["met"] for row in rows),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "machine": report.machine(),
        "kernel": str(moves.mover),
        "tiny": arguments.tiny,
        "tokens": shapes.tokens(arguments.tiny),
        "seconds": round(time.monotonic() - started),
        "stages": check.stages,
        "tests": tests,
        "portable": families,
        "exactness": exact,
        **timings,
        **tuned,
        "rows": rows + timings.get("rows", []) + tuned.get("rows", []),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which also run on a CPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=420, help="stop what has not finished by then")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        for facts in STAGES[arguments.stage[0]](arguments.stage[1], arguments.tiny):
            arguments.report.write_text(json.dumps(facts))
        return
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device here. To try the check on a CPU: make gpu-check ARGS=--tiny")
    if not arguments.report.parent.is_dir():
        parser.error(f"there is no folder {arguments.report.parent} for the report")
    found = _check(arguments)
    arguments.report.write_text(json.dumps(found, indent=1, ensure_ascii=False) + "\n")
    print(
        f"\n{report.table(found['rows'])}\n\n{'Passed' if found['ok'] else 'FAILED'}: see {arguments.report}"
    )
    sys.exit(not found["ok"])


main()
