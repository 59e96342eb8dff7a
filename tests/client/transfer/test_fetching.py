"""The two stages of a fetch, on a source that does as each test says, and the cache's side of them."""

import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import kvgraft
from kvgraft.base import background, moves
from kvgraft.base.background import Cancelled
from kvgraft.base.moves import Content, Move
from kvgraft.errors import IntegrityError
from kvgraft.formats import codec
from kvgraft.transfer.candidate import Candidate
from kvgraft.transfer.download import Download
from kvgraft.transfer.fetching import Fetch, Fetcher
from tests.support.artifacts import flip_bit, put, wait_for_cache

SIZE = 1000
PATIENCE = 30


def content_of(number):
    return np.full(SIZE, number, np.uint8)


class Scripted(Candidate):
    """The first of some downloads of one chunk. It notes what it is told in `events`."""

    def __init__(self, copies, target, events):
        super().__init__(Move(Content(SIZE, [copies[0]], stored=copies[0]), [target]))
        self.rest = copies[1:]
        self.target = target
        self.events = events

    def accept(self):
        self.events.append("accept")

    def retry(self, error):
        self.events.append(type(error))
        if not self.rest:
            raise error
        return Scripted(self.rest, self.target, self.events)

    def close(self):
        self.events.append("close")


class Scene:
    """A fetch of chunk `number`, whose source gives `copies` in turn, after calling `before_read`."""

    def __init__(self, number, copies, before_read=lambda: None):
        self.target = np.zeros(SIZE, np.uint8)
        self.events = []

        def read():
            before_read()
            return Scripted([content_of(copy) for copy in copies], self.target, self.events)

        self.fetch = Fetch(codec.name([content_of(number)]), read, lambda: self.events.append("verified"))


@pytest.fixture(params=moves.available(), ids=lambda mover: f"{mover.lanes}-{mover.compiled}")
def fetcher(request, monkeypatch):
    monkeypatch.setattr(moves, "mover", request.param)
    fetcher = Fetcher(threads=1)
    yield fetcher
    fetcher.close(wait=PATIENCE)


def test_only_the_right_digest_is_accepted_and_the_source_hears_of_each_wrong_one(fetcher):
    sound, mended, lost = Scene(1, [1]), Scene(2, [9, 9, 2]), Scene(3, [9])
    fetcher.start([sound.fetch, mended.fetch, lost.fetch])
    assert isinstance(lost.fetch.verified.exception(PATIENCE), IntegrityError)
    assert mended.fetch.verified.result(PATIENCE) is None and (mended.target == 2).all()
    assert sound.events == ["verified", "accept", "close"]
    assert mended.events == [IntegrityError, IntegrityError, "verified", "accept", "close"]
    assert lost.events == [IntegrityError, "close"]


def test_chunks_that_start_together_are_hashed_together_and_no_download_waits_in_memory(fetcher, monkeypatch):
    lanes = moves.mover.lanes
    scenes = [Scene(number, [number]) for number in range(2 * lanes + 1)]
    honest = moves.mover.hash
    batches = []

    def hash_and_note(batch):
        batches.append([move.content.stored is not None for move in batch])
        return honest(batch)

    monkeypatch.setattr(moves.mover, "hash", hash_and_note)
    fetcher.start([scene.fetch for scene in scenes])
    scenes[-1].fetch.verified.result(PATIENCE)
    assert [len(batch) for batch in batches] == [lanes, lanes, 1]
    assert not any(is_in_memory for batch in batches for is_in_memory in batch[:-1])


def test_an_owner_that_raises_fails_only_its_own_fetch(fetcher):
    def run_out_of_memory():
        raise MemoryError

    scenes = [Scene(number, [number]) for number in range(3)]
    scenes[1].fetch.on_verified = run_out_of_memory
    fetcher.start([scene.fetch for scene in scenes])
    assert isinstance(scenes[1].fetch.verified.exception(PATIENCE), MemoryError)
    for scene in (scenes[0], scenes[2]):
        assert scene.fetch.verified.exception(PATIENCE) is None
        assert scene.events == ["verified", "accept", "close"]


def refuse_threads(*arguments):
    raise RuntimeError("can't start new thread")


def test_every_retry_ends_although_no_more_threads_can_start(monkeypatch):
    fetcher = Fetcher(threads=16)
    started = threading.Event()
    scenes = [Scene(number, [9, number], lambda: started.wait(PATIENCE)) for number in range(3)]
    fetcher.start([scenes[0].fetch])
    monkeypatch.setattr(background, "start", refuse_threads)
    fetcher.start([scene.fetch for scene in scenes[1:]])
    started.set()
    assert [scene.fetch.verified.exception(PATIENCE) for scene in scenes] == [None] * 3
    fetcher.close(wait=PATIENCE)


def test_fetches_fail_if_no_thread_can_start_and_hold_up_no_later_one(fetcher, monkeypatch):
    failed = [Scene(number, [number]) for number in (1, 2)]
    with monkeypatch.context() as patch:
        patch.setattr(background, "start", refuse_threads)
        fetcher.start([scene.fetch for scene in failed])
    later = Scene(3, [3])
    fetcher.start([later.fetch])
    assert later.fetch.verified.result(PATIENCE) is None
    for scene in failed:
        assert isinstance(scene.fetch.verified.exception(0), RuntimeError) and not scene.target.any()


def test_a_download_that_arrives_after_cancel_is_not_written_or_accepted(fetcher):
    reading, arrived = threading.Event(), threading.Event()
    late = Scene(1, [1], lambda: (reading.set(), arrived.wait(PATIENCE)))
    fetcher.start([late.fetch])
    assert reading.wait(PATIENCE)
    late.fetch.cancel()
    arrived.set()
    assert isinstance(late.fetch.verified.exception(PATIENCE), Cancelled)
    assert not late.target.any() and late.events == ["close"]


def test_a_fetch_that_has_ended_does_not_hold_its_target(fetcher):
    scene = Scene(1, [1])
    fetch, target = scene.fetch, weakref.ref(scene.target)
    fetcher.start([fetch])
    fetch.verified.result(PATIENCE)
    fetcher.close(wait=PATIENCE)
    del scene
    assert target() is None


@pytest.fixture
def remote(serve):
    with kvgraft.connect(serve("--no-auth").address) as registry:
        yield registry


def test_a_pull_keeps_only_sound_chunks_and_leaves_no_temporary_file(remote, monkeypatch):
    made = put(remote, range(8), row=SIZE)
    mended, lost = made.artifact.chunks[1:]
    cache = remote.connection.resolver.cache
    honest = Download._read
    reads = []

    def damage(source, chunk):
        stored = honest(source, chunk).copy()
        if chunk == lost or chunk not in reads:
            stored[codec.HEADER_BYTES] ^= 1
        reads.append(chunk)
        return stored

    monkeypatch.setattr(Download, "_read", damage)
    with pytest.raises(IntegrityError, match="deposit it again"):
        remote.pull(made.digest)
    assert (reads.count(mended), reads.count(lost)) == (2, 3)
    assert cache.path(mended).read_bytes()[codec.HEADER_BYTES :] == made.content[mended][0].tobytes()
    assert not cache.has(lost) and not list(cache.folder.glob("*/.*"))


@pytest.mark.parametrize("damaged_byte", [0, -1], ids=["header", "content"])
def test_a_damaged_cached_chunk_is_replaced(remote, damaged_byte):
    made = put(remote, range(4), row=SIZE)
    chunk = made.artifact.chunks[1]
    resolver = remote.connection.resolver
    remote.pull(made.digest)
    sound = resolver.cache.path(chunk).read_bytes()
    flip_bit(resolver.cache.path(chunk), damaged_byte)
    assert resolver.source("default", "graft").content([chunk]) == made.content[chunk][0].tobytes()
    assert resolver.cache.path(chunk).read_bytes() == sound


def test_a_chunk_is_still_checked_when_the_caches_file_cannot_be_written(remote, monkeypatch):
    chunk = put(remote, range(4), row=SIZE).artifact.chunks[1]
    resolver = remote.connection.resolver
    honest = moves.mover.copy

    def full_disk(move, update=None):
        if move.target is not None:
            raise OSError(28, "No space left on device")
        return honest(move, update)

    monkeypatch.setattr(moves.mover, "copy", full_disk)
    with pytest.warns(kvgraft.KvgraftWarning, match="not caching: cannot write .*No space left"):
        resolver.source("default", "graft").check(chunk)
    assert not resolver.cache.has(chunk) and not list(resolver.cache.folder.glob("*/.*"))


def test_the_caches_thread_ends_with_a_registry_that_is_never_closed(remote):
    registry = kvgraft.connect(remote.address)
    writer = registry.connection.resolver.cache.write_later(threading.current_thread).result()
    wait_for_cache(registry)
    del registry
    gc.collect()
    writer.join(PATIENCE)
    assert not writer.is_alive()


EXITS_AT_ONCE = """
import sys, time
from pathlib import Path
from kvgraft.config.home import Home
from kvgraft.transfer.cache import LocalCache
cache = LocalCache(Home(Path(sys.argv[1])), 1000)
cache.write_later(lambda: (time.sleep(0.3), print("written")))
"""


def test_queued_writes_finish_before_python_exits(home):
    ran = subprocess.run([sys.executable, "-c", EXITS_AT_ONCE, home], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("written\n", "")
