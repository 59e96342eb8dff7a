"""The releases of llama-cpp-python that tests run on, each in an environment of its own."""

import pytest

from tests.support import engines, servers

OLDEST = "0.3.16"
NEWEST = "0.3.38"
_NEWEST_FOLDER = "llamacpp-newest"


def on_newest(*values, **options):
    """A test's case that starts with the newest release. CI has no time to compile that one."""
    return pytest.param(NEWEST, *values, marks=pytest.mark.long, **options)


def on_both(*values):
    """A test's case on each release."""
    return [pytest.param(OLDEST, *values), on_newest(*values)]


def use(release, monkeypatch):
    """Make `engines.python("llama.cpp")` this release's, for one test."""
    if release != NEWEST:
        return
    if not (servers.ROOT / ".engines" / _NEWEST_FOLDER / "installed").exists():
        servers.unavailable(f"llama-cpp-python {NEWEST} is not installed: run `make test-long`")
    monkeypatch.setitem(engines._FOLDERS, "llama.cpp", _NEWEST_FOLDER)
