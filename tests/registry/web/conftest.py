import pytest

from tests.support import browsers
from tests.support.consoles import console_of


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with browsers.visitor(browser) as opened:
        yield opened


@pytest.fixture
def console(registry):
    """The address of the namespace `default` in a shared console on the embedded registry."""
    with console_of(registry) as url:
        yield f"{url}/namespaces/default"
