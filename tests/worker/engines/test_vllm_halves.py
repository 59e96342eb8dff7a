"""The connector's finder and loader, which need no vLLM, on a real registry."""

import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import kvgraft
from kvgraft.connection.lookup import Match
from kvgraft.transfer.download import Download
from kvgraft_worker.base import hardware
from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.vllm.grafting.finder import Finder
from kvgraft_worker.engines.vllm.grafting.loader import Loader, LoadRequest, StepLoad
from kvgraft_worker.engines.vllm.pages import Pages
from tests.support import servers
from tests.support.artifacts import key_of, put
from tests.support.devices import SimulatedDevice


@pytest.fixture
def replica(serve):
    return serve("--no-auth")


@pytest.fixture
def shared(replica):
    with kvgraft.connect(replica.address) as registry:
        yield registry


class Rank:
    """A loader on a simulated device, with two layers of 200 blocks. A step of 4 tokens fills two blocks."""

    def __init__(self, registry):
        self.layers = torch.zeros(2, 200, 2, 8, dtype=torch.uint8)
        group = SimpleNamespace(kv_cache_spec=SimpleNamespace(block_size=2, page_size_bytes=16))
        config = SimpleNamespace(num_blocks=200, kv_cache_groups=[group])
        self.pages = Pages({"a": self.layers[0], "b": self.layers[1]}, config)
        self.writer = DeviceWriter({self.pages.device: SimulatedDevice()}, budget=0)
        self.loader = Loader(registry._connection, 0, 1, self.pages, self.writer)

    def start(self, name, made, first_block, seconds=60, skip=0):
        blocks = [(first_block + 2 * n + 1, first_block + 2 * n) for n in range(len(made.steps))]
        skips = [skip] + [0] * len(blocks)
        steps = map(StepLoad, (step.parts for step in made.manifest.steps), blocks, skips)
        self.loader.start(LoadRequest(name, "default", tuple(steps), seconds))
        return blocks

    def next_outcome(self):
        return servers.wait_until(lambda: next(self.loader.poll(), None))

    def holds(self, made, blocks):
        stored = (made.content[step.parts[0][0]][0].tobytes() for step in made.manifest.steps)
        return [self.pages.read(pair, self.writer) == data for pair, data in zip(blocks, stored, strict=True)]


@pytest.mark.parametrize("memory", ["0", "1MB"])
def test_requests_share_downloads_and_blocks_that_vllm_has_are_left_alone(shared, monkeypatch, memory):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", memory)
    made, rank = put(shared, range(80)), Rank(shared)
    first, second = rank.start("first", made, 0), rank.start("second", made, 100, skip=1)
    assert [rank.next_outcome().reason for _ in range(2)] == [None, None]
    assert rank.holds(made, first) == [True] * 20 and rank.holds(made, second) == [False] + [True] * 19
    assert not rank.layers[:, 101].any() and rank.layers[:, 100].equal(rank.layers[:, 0])
    assert rank.loader.fetched() == 20 * 64


def test_many_loads_share_one_bound_on_what_is_read_ahead(shared, monkeypatch):
    monkeypatch.setattr(hardware, "bytes_ahead", lambda: 8 * 64)
    rank, made = Rank(shared), [put(shared, range(n, n + 40)) for n in range(5)]
    blocks = [rank.start(str(n), one, 20 * n) for n, one in enumerate(made)]
    assert rank.loader._reader.borrowed == (8 + 4 * 2) * 64
    assert [rank.next_outcome().reason for _ in made] == [None] * 5
    assert all(all(rank.holds(*load)) for load in zip(made, blocks, strict=True))
    assert rank.loader._reader.borrowed == 0


def test_a_late_load_writes_no_block_after_it_is_given_up_and_serves_the_next(shared, monkeypatch):
    made, rank, go, honest = put(shared, range(16)), Rank(shared), threading.Event(), Download._read
    late = made.manifest.steps[3].parts[0][0]
    monkeypatch.setattr(
        Download, "_read", lambda s, chunk: (chunk == late and go.wait(), honest(s, chunk))[1]
    )
    try:
        blocks = rank.start("late", made, 0, seconds=2)
        outcome = rank.next_outcome()
        rank.start("meanwhile", made, 50)
        meanwhile = next(rank.loader.poll())  # It does not wait for the bucket again.
        assert (meanwhile.reason, meanwhile.unwritten) == (outcome.reason, (57, 56))
    finally:
        go.set()
    assert (outcome.reason.kind, outcome.unwritten) == ("deadline", blocks[3])
    servers.wait_until(lambda: rank.loader._reader.memory.get(late) is not None)
    again = rank.start("next", made, 100)
    assert next(rank.loader.poll()).reason is None and all(rank.holds(made, again))
    assert not rank.layers[:, blocks[3]].any()


def test_a_load_that_cannot_start_costs_only_a_recompute(shared, monkeypatch):
    made, rank = put(shared, range(8)), Rank(shared)
    monkeypatch.setattr(Download, "expect", lambda *_: 1 / 0)
    blocks = rank.start("request", made, 0)
    assert rank.next_outcome().unwritten == (*blocks[0], *blocks[1])


def test_time_in_vllms_queue_is_not_charged_to_the_deadline(shared, monkeypatch):
    made = put(shared, range(160))
    finder = Finder(shared._connection, made.fingerprint, made.manifest.parts, deadline=60)
    lookup = finder.start(range(161))
    lookup.future.result()
    before = time.monotonic() - lookup.started
    time.sleep(0.2)
    assert finder.poll(lookup).steps == 40 and lookup.seconds <= before

    monkeypatch.setattr(hardware, "bytes_ahead", lambda: 16 * 64)
    rank, outcome = Rank(shared), None
    blocks = rank.start("request", made, 0, seconds=0.3)
    while not outcome:  # vLLM comes back late, and only after all that was asked for has arrived.
        [arrival.ready.result() for part in rank.loader._loads[0][1]._ahead for arrival in part]
        time.sleep(0.2)
        outcome = next(rank.loader.poll(), None)
    assert outcome.reason is None and all(rank.holds(made, blocks))


def test_what_was_preloaded_outlasts_a_hung_registry_and_not_its_keys_trust(shared, replica):
    made = put(shared, range(16), "doc")
    finder = Finder(shared._connection, made.fingerprint, made.manifest.parts, deadline=1)
    finder.preload(["doc"])
    replica.process.send_signal(signal.SIGSTOP)
    longer = finder.start(range(30))
    assert servers.wait_until(lambda: finder.poll(longer)).steps == 4 and longer.seconds <= 0.5
    assert finder.poll(finder.start(range(17))).steps == 4
    assert finder.poll(finder.start(range(50, 70))).kind == "deadline"
    replica.process.send_signal(signal.SIGCONT)
    shared._connection.home.distrust(key_of(shared).id)
    servers.wait_until(lambda: not finder._trusted)
    assert not isinstance(finder.start(range(17)).verdict, Match)
    finder.close()
