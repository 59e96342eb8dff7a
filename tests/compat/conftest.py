import pytest

from tests.support import released


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return released.install(tmp_path_factory.mktemp("released"))
