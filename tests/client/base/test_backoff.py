"""Retries leave nothing behind."""

import gc
import weakref

import pytest
import tenacity

from kvgraft.base import backoff


class Chunk:
    pass


@pytest.mark.parametrize(
    ("error", "tries"), [(TimeoutError, 3), (KeyError, 1)], ids=["given up", "not retried"]
)
def test_an_error_that_was_handled_keeps_nothing_of_its_caller(error, tries):
    calls = []

    def fail():
        calls.append(None)
        raise error

    def caller():
        chunk = Chunk()
        try:
            backoff.retrying(TimeoutError, attempts=3, wait=tenacity.wait_none())(fail)
        except error:
            return weakref.ref(chunk)

    gc.disable()
    try:
        assert caller()() is None and len(calls) == tries
    finally:
        gc.enable()
