"""A console on an embedded registry, in the test's own process, and ways to read its pages."""

from contextlib import contextmanager
from pathlib import Path

from kvgraft.base import addresses
from kvgraft_registry.base.access import OWNER
from kvgraft_registry.base.settings import RegistrySettings
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.web.local_user import LocalUser
from kvgraft_registry.web.server import ConsoleServer


@contextmanager
def console_of(registry, home=None, caller=OWNER):
    """Yields its address. It is a shared console or, given a home, that user's. Nobody has to sign in."""
    database, bound = Database(str(Path(registry.address, "catalog.db")), 2), addresses.bind("127.0.0.1", 0)
    user = home and LocalUser(home, registry.address, {})
    server = ConsoleServer(database, RegistrySettings(), lambda *_: caller, bound, user=user)
    try:
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
    finally:
        server.stop()
        database.close()


def sign_in(page, url, token):
    assert page.goto(url).status == 401
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def words(page, selector="main"):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def tiles(page):
    return {
        tile.locator("dt").inner_text(): tile.locator("dd").first.inner_text()
        for tile in page.locator(".tile").all()
    }
