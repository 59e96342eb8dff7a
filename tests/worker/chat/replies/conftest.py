import pytest

from kvgraft_worker.base.limited_process import LimitedProcess
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from tests.support.replies import Family


@pytest.fixture(scope="session")
def helper():
    with LimitedProcess() as process:
        yield process


@pytest.fixture
def family(published, helper):
    """Makes a template's `Family`. They share one tokenizer, so only the latest can be used."""

    def make(name, vocabulary="single_bytes", response_template=None):
        tokenizer = published.tokenizer(name, vocabulary)
        tokenizer.response_template = response_template
        return Family(TransformersTokenizer(tokenizer), helper)

    return make
