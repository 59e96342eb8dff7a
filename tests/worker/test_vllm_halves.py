"""The connector's finder and loader, which need no vLLM, on a real registry."""

import signal
import time

import pytest

import kvgraft
from kvgraft.lookup import Match
from kvgraft_worker.engines.vllm.finder import Finder
from kvgraft_worker.engines.vllm.loader import Loader, Order, Piece
from tests.support import servers
from tests.support.artifacts import key_of, put


@pytest.fixture
def replica(serve):
    return serve("--no-auth")


@pytest.fixture
def shared(replica):
    with kvgraft.connect(replica.address) as registry:
        yield registry


def test_time_in_vllms_queue_is_not_charged_to_the_deadline(shared):
    made = put(shared, range(160))
    finder = Finder(shared._connection, made.fingerprint, made.manifest.parts, deadline=60)
    lookup = finder.start(range(161))
    lookup.future.result()
    before = time.monotonic() - lookup.started
    time.sleep(0.2)
    assert finder.poll(lookup).steps == 40 and lookup.seconds <= before

    written = []
    loader = Loader(shared._connection, 0, lambda content, blocks, skip: written.extend(blocks))
    pieces = tuple(Piece(step.parts, (n,), 0) for n, step in enumerate(made.manifest.steps))
    loader.start(Order("request", "default", pieces, seconds=0))
    while True:  # vLLM comes back only after all that was asked for has arrived.
        [future.result() for future in loader._loads[0].ahead]
        if outcomes := list(loader.poll()):
            break
    assert (outcomes[0].reason, written) == (None, [*range(40)])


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
