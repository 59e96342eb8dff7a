"""A scripted workload, and the statistics that it must give."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import kvgraft
from kvgraft.base import units
from kvgraft.connection import usage
from kvgraft.connection.misses import MissReason
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.keys import SigningKey
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_worker import Worker
from tests.support.artifacts import chunk_file, flip_bit, machine, put, sql
from tests.support.models import ids, tiny
from tests.support.servers import ROOT, wait_until

MISS = MissReason("nothing stored", "")


def test_the_counts_are_the_workloads_across_replicas_and_restarts(serve, postgres, tmp_path, cli):
    flags = ["--no-auth", "--database", postgres.new_database(), "--store", tmp_path / "store"]
    replicas, model, doc = [serve(*flags), serve(*flags)], tiny(), ids(32)
    first, second = (kvgraft.connect(replica.address) for replica in replicas)
    worker, other = (
        Worker.from_transformers(model, registry=r, step=s) for r, s in ((first, 16), (second, 8))
    )
    used, unread = worker.deposit([doc], "doc"), worker.deposit([doc[:16], ids(16, 5)], "unread")
    for number in range(6):  # The later ones come from memory, with no lookup.
        assert worker.prefill([doc, ids(3, number)]).grafted == 32
    worker.prefill([ids(3)], context="doc")
    worker.prefill([doc, ids(3)], fresh=True)
    worker.prefill([ids(20, 9)])
    assert other.prefill([doc, ids(3)]).miss_reason.kind == "another fingerprint"
    assert other.prefill([doc, ids(3, 1)]).grafted == 32  # Its own steps.
    for registry, replica in zip((first, second), replicas, strict=True):
        registry.close()
        replica.stop()

    registry, claim = kvgraft.connect(serve(*flags).address), used.claims(Deposit)[0].claim
    [whole], [day] = registry.stats(), registry.stats("day")
    assert (whole.hits, whole.misses) == (8, {"another fingerprint": 1, "nothing stored": 1})
    assert (whole.tokens_grafted, claim.computed_tokens) == (8 * 32, 32)
    assert whole.seconds_saved == 7 * claim.computed_microseconds / 1e6 > 0
    assert (whole.artifacts, whole.size, whole.unread_size) == (2, used.size + unread.size, unread.size)
    assert whole.unique_size == sum(chunk.size for chunk in {*used.chunks, *unread.chunks}) < whole.size
    assert whole.stored_bytes == registry.quotas.get().stored_bytes
    assert (day.hits, day.artifacts, day.key) == (8, 2, datetime.now(UTC).date().isoformat())
    assert [(r.tags, r.hits, r.unread_artifacts) for r in registry.stats("artifact")] == [
        (("doc:latest",), 7, 0),
        (("unread:latest",), 0, 1),
    ]
    assert {row.key: (row.hits, row.artifacts) for row in registry.stats("fingerprint")} == {
        worker.fingerprint.digest: (7, 2),
        other.fingerprint.digest: (1, 0),
    }
    there = {"KVGRAFT_REGISTRY": registry.address}
    assert "Hits 8 Misses 2:" in " ".join(cli("stats", **there).out.split())
    assert [row["key"] for row in cli("stats", "--unread", "--json", **there).json] == [unread.digest]


def test_a_report_whose_answer_is_lost_is_sent_again_by_itself_and_counted_once(registry, monkeypatch):
    service, sent = registry.connection.catalog.service, []

    def call(request, *more, send=service.call, **options):
        reply = send(request, *more, **options)
        if isinstance(request, pb.ReportUseRequest):
            sent.append(request.id)
            if len(sent) == 1:
                raise kvgraft.Unreachable("lost")
        return reply

    monkeypatch.setattr(service, "call", call)
    monkeypatch.setattr(usage, "_REPORT_SECONDS", 0.01)
    registry.connection.usage.miss("default", machine().digest, MISS)
    wait_until(lambda: len(sent) == 2)
    assert registry.stats()[0].misses == {"nothing stored": 1} and sent[0] == sent[1]


def test_a_program_that_never_closes_its_registry_reports_as_it_ends_unless_that_is_off(
    registry, monkeypatch
):
    code = f"import kvgraft; kvgraft.connect().connection.usage.hit('default', '{machine().digest}', None, 5)"
    for setting in ("on", "off"):
        monkeypatch.setenv("KVGRAFT_STATS", setting)
        subprocess.run([sys.executable, "-c", code], check=True)
        assert registry.stats()[0].tokens_grafted == 5


def test_use_is_counted_from_a_day_on_keeps_an_artifact_and_expires(registry):
    made = put(registry, range(4))
    sql(registry, "UPDATE artifacts SET used_at = 0")
    for days in (396, 5):
        registry.connection.usage.hit("default", machine().digest, made.artifact, 4)
        registry.connection.usage.send()
        sql(registry, f"UPDATE daily_use SET day = day - {days}")
    assert [registry.stats(since=datetime.now(UTC) - timedelta(days))[0].hits for days in (4, 5, 500)] == [
        0,
        1,
        2,
    ]
    assert registry.collect(unused_for=timedelta(1)).artifacts == 0 and registry.stats()[0].hits == 1
    with pytest.raises(kvgraft.InvalidInput, match="not 'week'"):
        registry.stats("week")


def prompt_tokens(row):
    return row.prompt_tokens, row.tokens_from_registry, row.tokens_from_memory


def test_an_agents_turns_are_all_hits_and_hardly_need_the_registry(registry, cli):
    model, system = tiny(), ids(16)
    Worker.from_transformers(model, step=16).deposit([system], "system")
    worker, chat, results = Worker.from_transformers(model, step=16), [system], []
    for turn in range(25):
        chat.append(ids(32, turn + 1))
        results.append(worker.prefill(chat))
    total = sum(result.grafted + result.computed for result in results)
    grafted = sum(result.grafted for result in results)
    worker.registry.close()

    [whole] = registry.stats()
    assert (whole.hits, whole.tokens_grafted, total, grafted) == (25, 10_000, 10_800, 10_000)
    for by in ("namespace", "artifact", "fingerprint", "day"):
        assert [prompt_tokens(row) for row in registry.stats(by)] == [
            (total, 32, grafted - 32)
        ]  # Kept from its second use.
    page = (ROOT / "docs/stats.md").read_text()
    assert "\n".join(cli("stats").out.splitlines()[:4]) in page
    assert " 92.6% 0.3% 25 " in " ".join(cli("stats", "--by", "day").out.split())


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2"])
def test_state_counts_for_the_registry_whenever_it_is_not_in_memory(registry, monkeypatch, family):
    """A window or a snapshot stands for all the tokens before it."""
    model, document = tiny(family), ids(96)
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "0")
    worker = Worker.from_transformers(model, registry=registry, step=16)
    worker.deposit([document], "doc")
    assert (
        worker.prefill([document, ids(3, 1)]).grafted
        == worker.prefill([ids(3, 2)], context="doc").grafted
        == 96
    )
    worker.prefill([ids(20, 3)])
    worker.prefill([document, ids(3, 1)], fresh=True)
    assert prompt_tokens(registry.stats()[0]) == (99 + 99 + 20, 2 * 96, 0)


def test_a_named_context_that_cannot_be_grafted_is_a_miss(registry):
    model = tiny()
    worker, other = (Worker.from_transformers(model, registry=registry, step=step) for step in (16, 8))
    made = worker.deposit([ids(32)], "doc")
    worker.deposit([ids(32)], "team/doc")
    registry.pull("doc", "doc.kvg")
    untrusted = put(registry, range(20, 28), key=SigningKey()).digest
    flip_bit(chunk_file(registry, made.chunks[-1]))
    for asker, context, error in [
        (other, "doc", kvgraft.FingerprintMismatch),
        (other, made.digest, kvgraft.FingerprintMismatch),
        (other, "team/doc", kvgraft.FingerprintMismatch),
        (worker, "absent", kvgraft.NotFound),
        (worker, untrusted, kvgraft.TrustError),
        (worker, "doc", kvgraft.IntegrityError),
        # These ask nothing of a namespace that exists.
        (other, "doc.kvg", kvgraft.FingerprintMismatch),
        (worker, "typo/doc", kvgraft.NotFound),
        (worker, "not a name", kvgraft.InvalidInput),
    ]:
        with pytest.raises(error):
            asker.generate([ids(3)], context=context, max_new_tokens=1)
    other.prefill([ids(3)], context="doc", fresh=True)
    assert {
        row.namespace: (row.misses, row.prompt_tokens) for row in registry.stats(all_namespaces=True)
    } == {
        "default": ({"another fingerprint": 2, "damaged": 1, "nothing stored": 1, "untrusted": 1}, 0),
        "team": ({"another fingerprint": 1}, 0),
    }


def test_a_report_of_more_saved_tokens_than_there_were_is_refused(registry):
    report = pb.ReportUseRequest(namespace="default", id="0" * 32)
    report.prompts.add(fingerprint=machine().digest, total=10, from_memory=6, from_registry=5)
    with pytest.raises(kvgraft.InvalidInput, match="more tokens that were not computed than prompt tokens"):
        registry.connection.catalog.service.call(report, pb.ReportUseResponse)


@pytest.mark.parametrize(
    ("part", "spelled"), [(0, "0.0%"), (1, "<0.1%"), (30, "0.3%"), (9999, ">99.9%"), (10_000, "100.0%")]
)
def test_a_share_is_never_rounded_to_nothing_or_to_all(part, spelled):
    assert units.spell_share(part, 10_000) == spelled
