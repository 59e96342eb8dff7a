import socket
import time
from pathlib import Path

import psutil
import pytest

import kvgraft
from kvgraft_worker.library import Rejected, Sandbox

pytestmark = pytest.mark.usefixtures("bubblewrap")


def run(body, *arguments, **options):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return Sandbox(**options).solve(f"import os, socket, sys\ndef solve(*given):\n{lines}", arguments)


def test_a_program_gets_its_arguments_and_its_prints_are_not_its_answer():
    assert run("print(99)\nimport numpy\nreturn numpy.array(given).sum()", 2, 3) == "5"
    assert run("import fractions\nreturn fractions.Fraction(2, 4)") == "1/2"


@pytest.mark.parametrize("isolated", [True, False])
def test_a_program_imports_the_files_that_it_is_given(isolated):
    files = {"shop/__init__.py": "", "shop/prices.py": "from rates import TAX", "rates.py": "TAX = 20"}
    program = "from shop.prices import TAX\ndef solve(net): return net + TAX"
    assert Sandbox(isolated=isolated).solve(program, [100], files=files) == "120"


@pytest.mark.parametrize("isolated", [True, False])
def test_only_the_sandbox_hides_files_and_the_network(home, tmp_path, monkeypatch, isolated):
    monkeypatch.setenv("A_SECRET", "hunter2")
    secret = tmp_path / "secret"
    secret.write_text("x")
    assert "hunter2" not in run(
        "return open('/proc/self/environ').read() + str(os.environ)", isolated=isolated
    )
    seen = run("return [os.path.exists(path) for path in given]", str(secret), __file__, isolated=isolated)
    assert seen == ("[false, false]" if isolated else "[true, true]")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        reached = run(
            "return socket.socket().connect_ex(('127.0.0.1', given[0])) == 0", port, isolated=isolated
        )
    assert reached == ("false" if isolated else "true")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("while True: pass", "more than 1.5 s"),
        ("return len(bytearray(1 << 30))", "256 MiB of memory"),
        ("while True: print('x' * 9999)", "1 MiB of output"),
        ("return 'x' * (2 << 20)", "1 MiB of output"),
        ("for n in range(9): open(str(n), 'wb').write(bytes(20 << 20))", "No space"),
        ("open(sys.prefix + '/lib/new', 'w')", "Read-only"),
        ("os.system('for n in $(seq 80); do sleep 9 & done; wait')", "64 processes"),
        ("os._exit(0)", "without a result"),
        ("return None", "returned nothing"),
        ("return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_program_past_a_limit_is_rejected_by_name(body, words):
    with pytest.raises(Rejected, match=words):
        run(body, seconds=1.5 if "while True: pass" in body else 30, memory=256 << 20)


def test_nothing_outlives_its_run():
    assert run("os.system('sleep 987.25 &')\nreturn 1") == "1"
    time.sleep(0.2)
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "987.25"]]


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'bwrap: no user namespaces' >&2; exit 1"])
def test_without_a_working_sandbox_nothing_runs_unless_asked(monkeypatch, tmp_path, bwrap):
    if bwrap:
        Path("bwrap").write_text(bwrap)
        Path("bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(kvgraft.KvgraftError, match="--no-sandbox") as refused:
        run("return 1")
    assert not isinstance(refused.value, Rejected)
    assert run("return 1", isolated=False) == "1"
