import pytest

from tests.support.gguf_files import write_gguf
from tests.support.models import tiny, tiny_tokenizer


@pytest.fixture
def gguf_file(tmp_path):
    def write(kind="F32", seed=0, **sampling):
        return write_gguf(
            tiny(seed=seed), tiny_tokenizer(), tmp_path / f"tiny-{kind}-{seed}.gguf", kind, **sampling
        )

    return write
