import pytest

from tests.support.conversations import Fleet


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as started:
        yield started
