"""The main job across processes, on other machines, on the real model and once installed."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import exactness

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_other_processes_hit_and_other_machines_miss(process, document, with_model):
    import torch

    stored = process(
        "deposit", document, *with_model, "-t", "doc", "--threads", 2, "--json", PYTHONHASHSEED=1
    ).json

    def ask(context, *more, threads=2, **environment):
        return process("ask", "Why?", *with_model, "-c", context, "--threads", threads, *more, **environment)

    hit = ask(document, "--json", "--check", PYTHONHASHSEED=2).json
    assert hit["tokens_grafted"] == stored["tokens"] and hit["check"]["equal"]
    machines = [({"MKL_CBWR": "COMPATIBLE"}, "MKL_CBWR unset"), ({"threads": 5}, "--threads 2")]
    if torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        machines.append(({"ATEN_CPU_CAPABILITY": "default"}, "cpu_instructions"))
    for machine, words in machines:
        refused = ask("doc", **machine)
        assert refused.code == 4 and words in refused.err, refused
        missed = ask(document, "--json", **machine).json
        assert missed["tokens_grafted"] == 0 and missed["miss_reason"].startswith("another fingerprint")


def test_a_model_that_the_hub_lacks_gets_one_line(process, document):
    process("deposit", document, "--model", "no/such-model", HF_HUB_OFFLINE=1).refused(3, "no/such-model")


@pytest.mark.long
@pytest.mark.parametrize("model", exactness.MODELS[:2])
def test_real_models_graft_exactly_across_processes(model):
    figures = exactness.measure(model, characters=1500, questions=3)
    assert (figures["equal_hashes"], figures["equal_texts"], figures["largest_kl"]) == (3, 3, 0)
    assert figures["moved"]["equal_hashes"] == 0 and figures["moved"]["largest_kl"] > 0


@pytest.mark.long
def test_the_demo_grafts_a_few_thousand_tokens(process):
    shown = process("demo", "--json").json
    assert (
        shown["ask"]["tokens_grafted"] == shown["deposit"]["tokens"] > 2000 and shown["ask"]["check"]["equal"]
    )


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_it_runs_once_installed_outside_the_checkout(process, document, with_model, tmp_path, source):
    def run(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    if source == "wheel":
        run("env", "CC=no-compiler", sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        [target] = Path("dist").glob("*-py3-none-any.whl")
    else:
        target = f"git+{ROOT.as_uri()}"
    # It borrows what it depends on. tests/deploy/test_images.py installs all that, from nothing.
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", target)
    program = [tmp_path / "venv/bin/kvgraft"]
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    # A .pth file does not follow the editable install.
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert run("venv/bin/python", "-c", "import kvgraft_worker as w; print(w.__file__)").startswith(
        str(packages)
    )
    assert (packages / "kvgraft_cli/handbook.txt").is_file()
    assert (packages / "kvgraft/_kernel.abi3.so").exists() == (source == "git")
    kernel = process("doctor", "--json", program=program).json["checks"][-1]
    assert (
        ("no-compiler did not run" in kernel["detail"])
        == (kernel["status"] == "warning")
        == (source == "wheel")
    )
    stored = process("deposit", document, *with_model, "-t", "doc", "--json", program=program).json
    reply = process("ask", "Why?", *with_model, "-c", "doc", "--check", "--json", program=program).json
    assert reply["tokens_grafted"] == stored["tokens"] and reply["check"]["equal"]
