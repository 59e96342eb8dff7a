"""Reading the examples out of a manual, and running them as written but for the model, host and port."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import servers
from tests.support.models import tiny, tiny_tokenizer
from tests.support.servers import ROOT

_PATH = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".servers/bin"), os.environ["PATH"]])


def commands(page, heading="", root=ROOT):
    """Each with its machine, and the lines that it is shown to print."""
    text = (root / page).read_text()
    if heading:
        text = text.partition(heading)[2].split("\n## ")[0]
    blocks = "".join(re.findall(r"(?s)```console\n(.*?)```", text)).replace("\\\n", " ")
    found = re.findall(r"(?m)^(\w*)\$ (.*)\n((?:(?!\w*\$ ).*\n)*)", blocks)
    assert found
    return [(machine, command, shown.strip()) for machine, command, shown in found]


HASH = r"\b[0-9a-f]{64}\b"
# What changes from one machine to the next: hashes, times, and ratios of times.
VARYING = {
    HASH: "[0-9a-f]{64}",
    r"\b\d+\.\d+ s\b": r"\d+\.\d+ s",
    r"\b\d+\.\d+x\b": r"\d+\.\d+x",
    "…": ".*",
}


def shows(said, shown):
    """Whether each shown line is a whole line of the output, in order. Columns may be wider."""

    def pattern(line):
        for varying, anything in VARYING.items():
            if found := re.search(varying, line):
                return pattern(line[: found.start()]) + anything + pattern(line[found.end() :])
        return re.escape(line)

    lines = iter(" ".join(line.split()) for line in said.splitlines())
    wanted = (
        pattern(" ".join(line.split())).replace(r"\ .*\ ", ".*")
        for line in shown.splitlines()
        if line.strip()
    )
    return all(any(re.fullmatch(each.replace(r"\ .*", ".*"), line) for line in lines) for each in wanted)


@contextmanager
def following(cli, tmp_path, model_folder):
    """Yields a function that runs `commands`. Machines have their own homes, and share one folder."""
    port, machines = servers.free_port(), {}
    standing_in = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": model_folder,
        "registry.example.com": "localhost",
        "0.0.0.0": "127.0.0.1",
        ":7443": f":{port}",
        ":8000": f":{port}",
        "serve-model": f"serve-model --listen 127.0.0.1:{port}",
    }

    def run(machine, command, shown, real_model):
        own = {"HOME": str(tmp_path / machine), "KVGRAFT_HOME": str(tmp_path / machine / ".kvgraft")}
        variables = machines.setdefault(machine, own)
        for written, here in standing_in.items():
            if not (real_model and here == model_folder):
                command = command.replace(written, here)
        shell = {"env": os.environ | variables | {"PATH": _PATH}, "text": True, "stdout": subprocess.PIPE}
        if command.startswith("export "):
            variables.update(word.split("=", 1) for word in command.split()[1:])
        elif command.endswith("&"):
            server = stack.enter_context(subprocess.Popen(["bash", "-c", f"exec {command[:-1]}"], **shell))
            stack.callback(server.kill)
            assert server.stdout.readline().startswith("Serving")
        else:
            if command.startswith("kvgraft") and not {*"<>|$"} & {
                *command
            }:  # This spares an import of torch.
                ran = cli(*shlex.split(command)[1:], **variables)
                code, said = ran.code, ran.out + ran.err * bool(ran.code)
            else:
                done = subprocess.run(["bash", "-c", command], **shell)
                code, said = done.returncode, done.stdout
            assert code == 0 and shows(said, shown), (command, said)

    with ExitStack() as stack:
        yield lambda steps, real_model=False: [run(*step, real_model) for step in steps]


def examples(page, root=ROOT, **given):
    """Runs a page's Python, and yields its variables after each block."""
    names = {
        "model": tiny(),
        "tokenizer": tiny_tokenizer(),
        "handbook": "Be on time. " * 60,
        "question": "Why?",
        **given,
    }
    for code in re.findall(r"(?s)```python\n(.*?)```", (root / page).read_text()):
        exec(code, names)
        yield names
