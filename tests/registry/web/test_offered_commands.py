"""Each command that the console offers runs in a shell as it is shown, with its placeholders filled in."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import kvgraft
from kvgraft.formats import attestation
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import SigningKey
from tests.support.artifacts import Made, attest, key_of, put
from tests.support.consoles import words

_COPIED = """(commands, values) => commands.map(command => [...command.childNodes].map(
  node => node.nodeName == "VAR" ? values[node.textContent] : node.textContent
).join(""))"""


@contextmanager
def web(*folder, **variables):
    command = [sys.executable, "-m", "kvgraft_cli", "web", *folder, "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        try:
            yield json.loads(process.stdout.readline())["web"]
        finally:
            process.send_signal(signal.SIGINT)


@pytest.mark.slow
def test_each_command_runs_as_it_is_shown(page, serve, model_folder, tmp_path):
    folder = tmp_path / "Bob's registry"
    model = shutil.copytree(model_folder, tmp_path / "my models/tiny")
    Path("handbook.txt").write_text("Be on time. " * 10)
    values = {"MODEL": model, "FILE": "handbook.txt", "NAME": "bob", "NAMESPACE": "team", "QUESTION": "Why?"}
    filled = {name: shlex.quote(str(value)) for name, value in values.items()}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    ran = {}

    def run_offered(url, **variables):
        page.goto(url)
        lines = page.locator("code").evaluate_all(_COPIED, filled)
        assert len(lines) == page.locator("body").inner_text().count("kvgraft ")
        environment = os.environ | {"PATH": path} | variables
        for line in lines:
            if line not in ran:
                ran[line] = subprocess.run(
                    ["sh", "-c", line], env=environment, capture_output=True, text=True, input=""
                )

    replica = serve("--web", "127.0.0.1:0")
    run_offered(
        replica.facts["web"], KVGRAFT_REGISTRY=replica.address, KVGRAFT_TOKEN=replica.token({"*": "admin"})
    )
    with kvgraft.connect(folder, namespace="team") as registry, web(folder) as link:
        root = link.partition("/sign-in")[0]
        team = f"{root}/namespaces/team"
        registry.quotas.set(10**9)
        run_offered(root)
        page.goto(link)
        run_offered(team)
        [deposited] = registry.inspect("handbook:v1")
        untrusted = put(registry, range(8), key=SigningKey())
        run_offered(f"{team}/artifacts/{untrusted.digest}")
        reason = words(page, "#standing .reason")
        for url in (root, f"{root}/namespaces", team, f"{team}/artifacts/{deposited.digest}"):
            run_offered(url)
        for tab in ("tags", "artifacts", "log", "disputes", "signers"):
            run_offered(f"{team}/{tab}")

    [refused] = [ran.pop(line) for line in list(ran) if untrusted.digest in line]
    assert refused.returncode == kvgraft.TrustError.exit_code and reason in refused.stderr
    assert {line: done.stderr for line, done in ran.items() if done.returncode} == {}
    by_verb = {line.partition("kvgraft ")[2].split()[0]: done for line, done in ran.items()}
    assert by_verb.keys() == {"token", "deposit", "audit", "stats", "verify", "pull", "ask", "key"}
    assert f"{deposited.tokens} tokens grafted" in by_verb["ask"].stderr


@pytest.mark.parametrize(
    ("claim", "engine", "shown", "placeholders"),
    [
        (
            Deposit(model="org/model", revision="abc"),
            "transformers",
            "--model org/model --revision abc --step 4",
            ["QUESTION"],
        ),
        (Deposit(model="tiny.gguf"), "llama.cpp", "--model MODEL --step 4", ["QUESTION", "MODEL"]),
        (
            Deposit(model="m", settings={"adapter": "../a", "align-weights": ""}),
            "transformers",
            "--model MODEL --adapter ADAPTER --align-weights --step 4",
            ["QUESTION", "MODEL", "ADAPTER"],
        ),
        (
            Deposit(model="m"),
            "vllm",
            "fingerprint --model MODEL --engine vllm --step 4 --engine-config FILE",
            ["MODEL", "FILE"],
        ),
    ],
    ids=["hub", "gguf", "adapter", "vllm"],
)
def test_what_only_the_depositors_machine_has_is_a_marked_placeholder(
    registry, console, page, claim, engine, shown, placeholders
):
    made = Made(range(8), key_of(registry), Fingerprint({"engine": engine, "step": 4}))
    made.artifact = Artifact(
        made.artifact.data, [attestation.sign(key_of(registry), made.digest, claim).envelope]
    )
    page.goto(f"{console}/artifacts/{made.publish(registry).digest}")
    command = page.locator("pre").last
    assert command.inner_text().endswith(shown) and command.locator("var").all_inner_texts() == placeholders
    assert all(f"{name} is " in words(page) for name in placeholders)


def test_a_command_takes_nothing_from_a_deposit_that_does_not_count(registry, console, page):
    stolen, honest = sorted([SigningKey(), SigningKey()], key=lambda key: key.id)
    made = Made(range(8), stolen)
    claim = Deposit(model="thief/model", revision="bad", settings={"adapter": "thief/adapter"})
    made.artifact = Artifact(made.artifact.data, [attestation.sign(stolen, made.digest, claim).envelope])
    made.publish(registry)
    for key in (stolen, honest):
        registry.keys.trust(key.id)
    registry.signers.revoke(stolen.id)
    assert registry.provenance(made.digest)[0].to_match == "--step 4"

    attest(registry, made, honest, Deposit(model="org/model", revision="abc"))
    flags = "--model org/model --revision abc --step 4"
    for verify in (False, True):
        assert registry.provenance(made.digest, verify=verify)[0].to_match == flags
    page.goto(f"{console}/artifacts/{made.digest}")
    assert page.locator("pre").last.inner_text().endswith(flags) and "thief" not in page.content()
    page.goto(f"{console}/artifacts")
    assert words(page, "[data-label='Model']") == "org/model"


@pytest.mark.slow
def test_a_chat_that_no_question_can_follow_is_offered_a_command_that_runs(
    registry, console, page, cli, model_folder
):
    from kvgraft_worker import Worker

    worker = Worker.from_pretrained(model_folder, registry=registry)
    chat = [{"role": "system", "content": "Be brief. " * 10}, {"role": "user", "content": "Why?"}]
    for messages, verb in ((chat, "fingerprint"), (chat[:1], "ask")):
        deposited = worker.deposit(worker.chat(messages))
        page.goto(f"{console}/artifacts/{deposited.digest}")
        filled = {"MODEL": shlex.quote(str(model_folder)), "QUESTION": "How?"}
        [line] = page.locator("pre code").last.evaluate_all(_COPIED, filled)
        offered = shlex.split(line)[1:]
        assert cli(*offered).code == 0 and offered[0] == verb


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["KVGRAFT_REGISTRY", "KVGRAFT_HOME"])
def test_a_command_runs_in_a_shell_that_lacks_the_consoles_variables(page, tmp_path, variable):
    folder = tmp_path / "else where"
    place = {"address": folder} if variable == "KVGRAFT_REGISTRY" else {"home": folder}
    with kvgraft.connect(**place) as registry:
        made = put(registry, range(8))
    with web(**{variable: str(folder)}) as link:
        page.goto(link)
        page.goto(f"{link.partition('/sign-in')[0]}/namespaces/default/artifacts/{made.digest}")
        line = page.locator("pre").first.inner_text()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-c", line], env=environment, capture_output=True, text=True)
    assert "kvgraft verify" in line and done.returncode == 0, done.stderr
