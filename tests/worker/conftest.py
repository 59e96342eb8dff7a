import pytest

from kvgraft_worker import Worker
from tests.support.models import STEP, tiny, tiny_tokenizer


@pytest.fixture
def model():
    return tiny()


@pytest.fixture
def make_worker(registry):
    def make(model, tokenizer=None, step=STEP, registry=registry):
        return Worker.from_transformers(model, tokenizer, registry=registry, step=step)

    return make


@pytest.fixture
def worker(model, make_worker):
    return make_worker(model, tiny_tokenizer())
