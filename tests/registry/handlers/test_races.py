"""A collection and a writer, stopped at the worst moments, on PostgreSQL."""

import pytest

import kvgraft
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft.transfer.upload import Upload
from kvgraft_registry.catalog import garbage, sessions
from kvgraft_registry.embedded import EmbeddedService
from kvgraft_registry.handlers import commit
from tests.support.artifacts import put


@pytest.fixture
def registry(postgres, tmp_path):
    service = EmbeddedService(tmp_path / "store", database=postgres.new_database())
    with kvgraft.Registry(Connection(service, Home(), "default")) as opened:
        yield opened


@pytest.fixture
def unneeded(registry):
    """An artifact that is gone, and whose chunks are still live."""
    made = put(registry, range(8))
    registry.remove(made.digest)
    return made


def before(monkeypatch, module, name, action):
    """Run `action` once, just before a function. Returns a list that gains its result."""
    honest, results = getattr(module, name), []

    def interrupted(*arguments):
        monkeypatch.setattr(module, name, honest)
        results.append(action())
        return honest(*arguments)

    monkeypatch.setattr(module, name, interrupted)
    return results


def test_a_commit_after_the_collector_has_chosen_its_chunks(registry, unneeded, monkeypatch):
    ran = before(monkeypatch, garbage, "doom", lambda: unneeded.publish(registry))
    assert registry.collect().chunks == 0 and ran and registry.verify(unneeded.digest)


def test_an_offer_after_the_collector_has_chosen_its_chunks(registry, unneeded, monkeypatch):
    with Upload(registry._connection.service, "default") as upload:
        ran = before(monkeypatch, garbage, "doom", lambda: upload.lease(unneeded.artifact.chunks))
        assert registry.collect().chunks == 0 and ran == [set()] and upload.commit(unneeded.artifact).created


def test_a_collection_inside_a_commit(registry, unneeded, monkeypatch):
    with Upload(registry._connection.service, "default") as upload:
        ran = before(monkeypatch, commit, "lock_catalog", registry.collect)
        upload.commit(unneeded.artifact)
    assert ran[0].chunks == 0 and registry.verify(unneeded.digest)


def test_a_collection_inside_an_offer(registry, unneeded, monkeypatch):
    with Upload(registry._connection.service, "default") as upload:
        ran = before(monkeypatch, sessions, "issue_tickets", registry.collect)
        upload.send(unneeded.artifact.chunks, unneeded.load)
        assert ran[0].chunks == 0 and upload.commit(unneeded.artifact).created


def test_a_publish_between_the_doom_and_the_delete_gets_new_objects(registry, unneeded, monkeypatch):
    store = registry._connection.service._dispatcher.store
    ran = before(monkeypatch, store, "delete", lambda: unneeded.publish(registry))
    assert registry.collect().chunks == 3 and ran and registry.verify(unneeded.digest)
