import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

import kvgraft
from kvgraft_cli import main
from tests.support import preloaded, servers

pytest.register_assert_rewrite("tests.support.models")
pytest_plugins = ["tests.support.durations", "tests.support.new_catalogs"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests share the cores, and a tiny model gains nothing from threads. Those that need them ask for two.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# With torch imported, each search for garbage visits many objects, so searches are made rare.
gc.set_threshold(50_000)
os.environ.update(servers.CREDENTIALS)
for name in [name for name in os.environ if name.startswith("KVGRAFT_")]:
    del os.environ[name]
# On busy cores, a sound graft can be late. The tests of outages put the default back.
os.environ["KVGRAFT_GRAFT_DEADLINE"] = "60s"

servers.Replica.interpreter = preloaded.Interpreter(
    sys.executable,
    [
        "alembic.command",
        "kvgraft_cli.main",
        "kvgraft_cli.operating.serve",
        "kvgraft_registry.server.grpc_server",
        "kvgraft_registry.startup",
        "kvgraft_registry.stores.s3",
        "kvgraft_registry.web.server",
        "sqlalchemy.dialects.postgresql",
        "sqlalchemy.dialects.sqlite",
    ],
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGRAFT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def two_threads():
    """For a test of exactness, since a kernel may split its sums among threads."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def registry():
    with kvgraft.connect() as opened:
        yield opened


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.support.models import tiny, tiny_tokenizer

    folder = tmp_path_factory.mktemp("models") / "tiny-llama"
    tiny().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    from tests.support import templates

    return templates.Published(tmp_path_factory.mktemp("published"))


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, code, *words):
        """Assert one clear line, with no traceback."""
        noise = re.compile("Loading weights|Triton is installed")  # From libraries, as they are imported.
        lines = [line for line in self.err.splitlines() if line and not noise.search(line)]
        assert (self.code, self.out, len(lines)) == (code, "", 1), self
        assert lines[0].startswith("error: ") and all(word in lines[0] for word in words), lines[0]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, which spares each one the import of torch."""

    def run(*arguments, **environment):
        capsys.readouterr()
        with monkeypatch.context() as patch, ExitStack() as undo:
            if "--threads" in arguments:  # It would last into other tests, and change their fingerprints.
                import torch

                undo.callback(torch.set_num_threads, torch.get_num_threads())
            for name, value in environment.items():
                patch.setenv(name, str(value))
            code = main.run([str(argument) for argument in arguments])
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture
def process():
    """Runs a command in a process of its own."""

    def run(*arguments, stdin="", program=(sys.executable, "-m", "kvgraft_cli"), **environment):
        environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        command = [*program, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, input=stdin, capture_output=True, text=True, timeout=900
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    return run


def pytest_collection_finish():
    gc.freeze()  # The imported libraries stay, so no later search for garbage needs to visit them.


def pytest_addoption(parser):
    about = "reach PostgreSQL through PgBouncer, or promote a standby before each test that uses it"
    parser.addoption("--postgres", choices=["direct", "pooled", "promoted"], default="direct", help=about)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory, pytestconfig):
    folder, how = tmp_path_factory.mktemp("postgres"), pytestconfig.getoption("--postgres")
    with ExitStack() as stack:
        server = (
            servers.Pair(folder, stack)
            if how == "promoted"
            else stack.enter_context(servers.Postgres(folder))
        )
        yield stack.enter_context(servers.PgBouncer(folder / "pooler", server)) if how == "pooled" else server


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """After its fixtures, so that its replicas have connections to lose."""
    if item.config.getoption("--postgres") == "promoted" and "postgres" in item._request._fixture_defs:
        item._request.getfixturevalue("postgres").fail_over()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with servers.Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def serve(tmp_path):
    """Starts replicas that stop with the test."""
    with ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(
            servers.Replica(tempfile.mkdtemp(dir=tmp_path), *flags, **more)
        )
