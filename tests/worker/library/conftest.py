import shutil
from dataclasses import replace

import pytest

from kvgraft_worker import Library, Worker
from tests.support.embedders import tiny_embedder
from tests.support.models import tiny, tiny_tokenizer
from tests.support.servers import unavailable


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("embedders") / "words")


@pytest.fixture
def bubblewrap():
    if not shutil.which("bwrap"):
        unavailable("bubblewrap is not installed")


@pytest.fixture
def open_library(registry, embedder, bubblewrap):
    def make(registry=registry, step=128, name="default", **options):
        worker = Worker.from_transformers(tiny(), tiny_tokenizer(), registry=registry, step=step)
        return Library(worker, name, **{"embedder": embedder, **options})

    return make


@pytest.fixture
def library(open_library):
    return open_library()


@pytest.fixture
def says(monkeypatch):
    """Random weights write noise. This runs the real graft, and then puts the given words in its place."""

    def script(library, *replies):
        worker, left = library.workspace.worker, list(replies)

        def generate(*arguments, **options):
            reply = Worker.generate(worker, *arguments, **options | {"max_new_tokens": 2})
            return replace(reply, text=left.pop(0) if len(left) > 1 else left[0])

        monkeypatch.setattr(worker, "generate", generate)

    return script
