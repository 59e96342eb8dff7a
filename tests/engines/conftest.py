import pytest

from tests.support import llama_releases
from tests.support.gguf_files import write_gguf
from tests.support.models import tiny, tiny_tokenizer


@pytest.fixture(params=llama_releases.on_both())
def llama_release(request, monkeypatch):
    """Runs a test on each release of llama-cpp-python, or on those that it gives indirectly."""
    llama_releases.use(request.param, monkeypatch)
    return request.param


@pytest.fixture
def gguf_file(tmp_path):
    def write(kind="F32", seed=0, **sampling):
        return write_gguf(
            tiny(seed=seed), tiny_tokenizer(), tmp_path / f"tiny-{kind}-{seed}.gguf", kind, **sampling
        )

    return write


@pytest.fixture
def replica(serve, monkeypatch):
    started = serve("--no-auth")
    monkeypatch.setenv("KVGRAFT_REGISTRY", started.address)
    return started
