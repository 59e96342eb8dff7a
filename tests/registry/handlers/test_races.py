"""A collection and a writer, stopped at the worst moments, on PostgreSQL."""

from datetime import timedelta

import pytest

import kvgraft
from kvgraft.catalog import retention as client_retention
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft_registry.base.events import Events
from kvgraft_registry.catalog import sessions
from kvgraft_registry.catalog.removing import garbage
from kvgraft_registry.embedded import EmbeddedService
from kvgraft_registry.handlers import collector, commit
from tests.support.artifacts import chunk_file, put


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
    with registry.connection.publisher.upload("default") as upload:
        ran = before(monkeypatch, garbage, "doom", lambda: upload.lease(unneeded.artifact.chunks))
        assert registry.collect().chunks == 0 and ran == [set()] and upload.commit(unneeded.artifact).is_new


def test_a_collection_inside_a_commit(registry, unneeded, monkeypatch):
    with registry.connection.publisher.upload("default") as upload:
        ran = before(monkeypatch, commit, "lock_catalog", registry.collect)
        upload.commit(unneeded.artifact)
    assert ran[0].chunks == 0 and registry.verify(unneeded.digest)


def test_a_collection_inside_an_offer(registry, unneeded, monkeypatch):
    with registry.connection.publisher.upload("default") as upload:
        ran = before(monkeypatch, sessions, "issue_tickets", registry.collect)
        upload.send(unneeded.artifact.chunks, unneeded.load)
        assert ran[0].chunks == 0 and upload.commit(unneeded.artifact).is_new


def test_a_publish_between_the_doom_and_the_delete_gets_new_objects(registry, unneeded, monkeypatch):
    store = registry.connection.catalog.service._dispatcher.store
    ran = before(monkeypatch, store, "delete", lambda: unneeded.publish(registry))
    assert registry.collect().chunks == 3 and ran and registry.verify(unneeded.digest)


@pytest.mark.parametrize("meanwhile", ["tagged", "frozen", "deposited"])
def test_retention_spares_what_was_touched_after_it_chose(registry, monkeypatch, meanwhile):
    old, _ = put(registry, range(8), "doc:old"), put(registry, range(1, 9), "doc:new")
    choose = collector._Collection._leaving

    def leaving(self, db):
        rows = choose(self, db)
        assert len(rows) == 1
        if meanwhile == "tagged":
            registry.tag(old.digest, "kept")
        else:
            registry.set_immutable("doc:old") if meanwhile == "frozen" else old.publish(registry)
        return rows

    monkeypatch.setattr(collector._Collection, "_leaving", leaving)
    assert registry.collect(keep_last=1).artifacts == 0 and registry.verify("doc:old")


def test_a_collection_in_many_pages_does_what_its_dry_run_said(registry, monkeypatch):
    for number in range(7):  # Each shares its first step with all, and its second with some.
        put(registry, [0] * 4 + [number // 2] * 4 + [number] * 4, "doc")
    registry.remove(put(registry, range(50, 62)).digest)
    folder = chunk_file(registry, put(registry, range(4), "other").artifact.chunks[0]).parent
    for number in range(5):
        (folder / f"{number:032x}").write_bytes(b"orphan")
    options = {"keep_last": 1, "sweep": True, "grace": timedelta(0)}
    whole, pages = registry.collect(dry_run=True, **options), []
    monkeypatch.setattr(client_retention, "_PAGE_SECONDS", 1e-12)
    monkeypatch.setattr(collector, "_REMOVALS", 2)
    monkeypatch.setattr(garbage, "BATCH", 2)
    monkeypatch.setattr(garbage, "_WINDOW", 5)
    monkeypatch.setattr(Events, "collected", lambda _, reply: pages.append(reply))
    assert (whole.artifacts, whole.chunks, whole.orphans) == (6, 19, 5)
    assert registry.collect(dry_run=True, **options) == whole == registry.collect(**options)
    assert (
        len(pages) > 10
        and registry.collect(**options).chunks == 0
        and not registry.audit(read_data=1).findings
    )
