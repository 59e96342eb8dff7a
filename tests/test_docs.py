"""The manual's commands, run as they are written but for the model, the host and the port."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest

import kvgraft
from tests.support import servers
from tests.support.artifacts import put
from tests.support.servers import ROOT

_PATH = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".servers/bin"), os.environ["PATH"]])


def commands(page, heading=""):
    """Each with its machine, and the last line that it is shown to print."""
    text = (
        (ROOT / page).read_text().partition(heading)[2].split("\n## ")[0]
        if heading
        else (ROOT / page).read_text()
    )
    blocks = "".join(re.findall(r"(?s)```console\n(.*?)```", text)).replace("\\\n", " ")
    found = re.findall(r"(?m)^(\w*)\$ (.*)\n((?:(?!\w*\$ ).*\n)*)", blocks)
    assert found
    return [(machine, command, shown.strip().rpartition("\n")[2]) for machine, command, shown in found]


@pytest.fixture
def follow(cli, tmp_path, model_folder):
    """Every machine has a home and variables of its own, and all share one folder."""
    port, machines = servers.free_port(), {}
    standing_in = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": model_folder,
        "registry.example.com": "localhost",
        "0.0.0.0": "127.0.0.1",
        ":7443": f":{port}",
    }

    def run(machine, command, shown):
        own = {"HOME": str(tmp_path / machine), "KVGRAFT_HOME": str(tmp_path / machine / ".kvgraft")}
        variables = machines.setdefault(machine, own)
        for written, here in standing_in.items():
            command = command.replace(written, here)
        shell = {"env": os.environ | variables | {"PATH": _PATH}, "text": True, "stdout": subprocess.PIPE}
        if command.startswith("export "):
            variables.update([command.removeprefix("export ").split("=", 1)])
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
            # Figures and digests are the real model's.
            pattern = ".+".join(map(re.escape, re.split(r"…|sha256:\w+|\d[\d.,]*x?", shown)))
            assert code == 0 and re.search(pattern, said), (command, said)

    with ExitStack() as stack:
        yield lambda steps: [run(*step) for step in steps]


@pytest.mark.slow
def test_the_readme_and_the_tutorial(follow):
    import torch

    Path("handbook.txt").write_text("Probation lasts three months. " * 12)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for step in commands("README.md") + commands("docs/tutorial.md"):
            follow([step])
            torch.set_num_threads(2)  # As a new process would.
    finally:
        torch.set_num_threads(threads)


def test_the_readmes_python(capsys):
    from tests.support.models import tiny, tiny_tokenizer

    names = {"model": tiny(), "tokenizer": tiny_tokenizer(), "handbook": "Be on time.", "question": "Why?"}
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1], names)
    assert names["worker"].prefill(["Be on time.", "When?"]).grafted and capsys.readouterr().out


@pytest.mark.slow
def test_backup_destroy_and_restore(follow, postgres, minio, serve, monkeypatch, tmp_path):
    url, store = postgres.new_database(), minio.new_store()
    replica = serve("--database", url, *servers.on_s3(minio, store))
    variables = {
        "KVGRAFT_DATABASE": url,
        "BUCKET": store.removeprefix("s3://"),
        "RCLONE_S3_ENDPOINT": minio.endpoint,
        "RCLONE_S3_PROVIDER": "Minio",
        "KVGRAFT_REGISTRY": replica.address,
        "KVGRAFT_TOKEN": replica.token({"*": "admin"}),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    dump, copy = commands("docs/operations.md", "## Backup")
    *restore, audit, sweep = commands("docs/operations.md", "## Restore")
    with kvgraft.connect(home=tmp_path / ".kvgraft") as registry:
        kept = [put(registry, range(n, n + 9), f"doc:{n}").digest for n in range(5)]
        follow([dump])
        late = put(registry, range(50, 59), "late")  # It is in the copy of the bucket, and not in the dump.
        registry.audit()
        follow([copy])

        replica.stop()
        with psycopg.connect(postgres.url(), autocommit=True) as db:
            for statement in ("DROP DATABASE {} WITH (FORCE)", "CREATE DATABASE {}"):
                db.execute(statement.format(url.rpartition("/")[2]))
        for key in (*minio.keys(store), "kvgraft.json"):
            minio.client.delete_object(Bucket="bucket", Key=f"{store.rpartition('/')[2]}/{key}")

        follow(restore)
        replica.start()
        with pytest.raises(kvgraft.IntegrityError, match="audit --reset"):
            registry.verify("doc:0")
        follow([audit, sweep])
        assert [registry.verify(f"doc:{n}")[0].digest for n in range(5)] == kept
        assert late.publish(registry, "late") and not registry.audit(read_data=1).findings


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings], (
                page.name,
                anchor,
            )
