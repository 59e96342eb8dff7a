"""Every on/off variable takes the same words."""

import pytest

import kvgraft
from kvgraft.config import environment as client_environment
from kvgraft_cli.common import environment as cli_environment
from kvgraft_registry import startup
from kvgraft_worker.base import environment as worker_environment

READERS = {
    "KVGRAFT_WATCH": client_environment.watches,
    "KVGRAFT_STATS": client_environment.reports_stats,
    "KVGRAFT_REQUIRE_GPU": worker_environment.requires_gpu,
    "KVGRAFT_DETERMINISTIC": worker_environment.deterministic,
    "KVGRAFT_DEBUG": cli_environment.debug,
}
WORDS = dict.fromkeys(["on", "True", "YES", " 1 ", "t", "y"], True)
WORDS |= dict.fromkeys(["off", "False", "NO", " 0 ", "f", "n"], False)


@pytest.mark.parametrize(("name", "read"), READERS.items())
def test_a_variable_takes_each_word_and_names_any_other(name, read, monkeypatch):
    for word, meaning in WORDS.items():
        monkeypatch.setenv(name, word)
        assert read() is meaning, word
    monkeypatch.setenv(name, "")
    assert read() is (name in ("KVGRAFT_WATCH", "KVGRAFT_STATS"))
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(kvgraft.InvalidInput, match=f"{name} must be on or off .*'maybe'"):
        read()


def test_a_variable_that_stands_for_a_flag_takes_the_same_words(cli, monkeypatch):
    started = []
    monkeypatch.setattr(startup, "serve", lambda deployment, *_: started.append(deployment.verbose))
    for word in WORDS:
        assert cli("serve", KVGRAFT_VERBOSE=word).code == 0
    assert started == list(WORDS.values())
    cli("serve", KVGRAFT_VERBOSE="maybe").refused(2, "KVGRAFT_VERBOSE must be on or off", "maybe")


def test_a_wrong_word_for_debugging_gets_one_line(cli):
    cli("ls", KVGRAFT_DEBUG="maybe").refused(2, "KVGRAFT_DEBUG", "on or off")
