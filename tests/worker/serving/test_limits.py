"""The model server's bounds on memory and time, and its health."""

import json
import logging
import socket
import threading
import weakref
from contextlib import ExitStack

import openai
import pytest

from kvgraft_worker.chat.replies.text import Detokenizer
from kvgraft_worker.serving import request_queue
from tests.support import servers
from tests.support.models import tiny, tiny_tokenizer
from tests.support.templates import said
from tests.worker.serving.test_operation import CHAT, gate, metric, raw, sent  # noqa: F401

MEGABYTE = 1_000_000


def stalled(client, size):
    """An upload that stops one byte short."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
    connection.sendall(head.encode() + b" " * (size - 1))
    return connection


def test_a_body_that_would_swell_when_parsed_is_refused(serving, worker):
    client = serving(worker, body_bytes=2 * MEGABYTE)
    reply = raw(client, "POST", "/v1/chat/completions", json=CHAT | {"tools": [{}] * 600_000})
    assert (reply.status, reply.json()["error"]["code"]) == (413, "body_too_large")
    assert "too many JSON values" in reply.json()["error"]["message"]
    assert metric(client, "request_memory_bytes") == 0


def test_stalled_uploads_fill_only_their_share_and_small_requests_still_pass(serving, worker):
    client = serving(worker, body_bytes=MEGABYTE)
    with ExitStack() as uploads:
        for count in range(1, 13):
            uploads.enter_context(stalled(client, MEGABYTE))
            counted = count * 4 * (MEGABYTE - 1)
            servers.wait_until(lambda counted=counted: metric(client, "request_memory_bytes") == counted)
        assert uploads.enter_context(stalled(client, MEGABYTE)).recv(12) == b"HTTP/1.1 429"
        assert client.chat.completions.create(**CHAT).usage.completion_tokens == 12
    servers.wait_until(lambda: metric(client, "request_memory_bytes") == 0)


def test_a_queued_request_counts_as_what_it_is_once_parsed(serving, worker, gate):  # noqa: F811
    client = serving(worker, body_bytes=MEGABYTE)
    swelling = {"metadata": [{}] * 100_000}
    with sent(client, **swelling):
        servers.wait_until(lambda: metric(client, "first_token_seconds_count") == 1)
        with pytest.raises(openai.RateLimitError, match="memory for requests is full"):
            client.chat.completions.create(**CHAT | swelling)
    gate.release(1000)
    servers.wait_until(lambda: metric(client, "request_memory_bytes") == 0)
    assert client.chat.completions.create(**CHAT | swelling).choices


def test_a_body_has_a_deadline(serving, worker):
    client = serving(worker, body_seconds=0.2)
    with stalled(client, 100) as upload, upload.makefile("rb") as reply:
        head, _, body = reply.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 408") and json.loads(body)["error"]["code"] == "body_timeout"


def test_a_stalled_upload_does_not_keep_the_server_from_stopping(serving, worker):
    client = serving(worker, body_seconds=600, drain_seconds=600)
    with stalled(client, 100) as upload:
        servers.wait_until(lambda: metric(client, "request_memory_bytes"))
        client.stop_server()
        assert upload.recv(12) == b"HTTP/1.1 408"
        servers.wait_until(lambda: not client.server_thread.is_alive())


@pytest.mark.parametrize(
    "opening",
    [
        b"",
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: loc",
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n",
    ],
    ids=["nothing", "half a head", "a refused body"],
)
def test_bytes_that_no_endpoint_reads_have_a_deadline_too(serving, worker, opening):
    client = serving(worker, body_seconds=0.3)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=10) as connection:
        connection.sendall(opening)
        if opening.endswith(b"\r\n\r\n"):
            assert connection.recv(12) == b"HTTP/1.1 413"
            connection.sendall(b" ")
        while connection.recv(4096):
            pass


def test_a_reply_may_take_longer_than_the_deadline(serving, worker, gate):  # noqa: F811
    client = serving(worker, body_seconds=0.2)
    for _ in range(2):
        threading.Timer(0.6, gate.release, [12]).start()
        assert client.chat.completions.create(**CHAT).usage.completion_tokens == 12


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_nobody_reads_does_not_keep_the_server_from_stopping(
    serving, worker, monkeypatch, stream
):
    # Far more than the kernel takes.
    monkeypatch.setattr(Detokenizer, "add", lambda *_: "word" * MEGABYTE)
    client = serving(worker, body_seconds=0.3, drain_seconds=600)
    with sent(client, stream=stream, max_tokens=4, logit_bias={"70": 100}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        client.stop_server()
        client.server_thread.join(20)
        assert not client.server_thread.is_alive()


def test_rendering_ends_once_the_client_has_left(serving, make_worker, monkeypatch):
    tokenizer = tiny_tokenizer()
    client = serving(make_worker(tiny(max_position_embeddings=50_000), tokenizer))
    honest, has_left, sizes = tokenizer.apply_chat_template, threading.Event(), []

    def render(messages, **options):
        sizes.append(len(messages))
        if len(messages) > 1000:
            has_left.wait(60)
        return honest(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", render)
    messages = [said(["user", "assistant"][number % 2], str(number)) for number in range(1001)]
    with sent(client, messages=messages):
        servers.wait_until(lambda: 1001 in sizes)
    servers.wait_until(lambda: metric(client, 'requests_total{status="499"}') == 1)
    has_left.set()
    assert client.chat.completions.create(**CHAT).choices
    assert len(sizes) < 50


@pytest.mark.parametrize("error", [RuntimeError("CUDA error: an illegal memory access"), MemoryError()])
def test_a_model_that_fails_every_request_is_unhealthy_until_it_runs_again(
    serving, make_worker, model, monkeypatch, error
):
    failures = []

    def fail(*_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(request_queue, "_IDLE_SECONDS", 0.05)
    model.get_input_embeddings().register_forward_hook(fail)
    client = serving(make_worker(model, tiny_tokenizer()))

    def statuses(request=CHAT):
        reply = raw(client, "POST", "/v1/chat/completions", json=request)
        return reply.status, raw(client, "GET", "/health").status

    assert statuses(CHAT | {"messages": [said("user", "long " * 1000)]}) == (400, 200)
    failures.append(error)
    assert statuses() == (500, 200)
    failures.extend([error] * 100_000)
    assert statuses() == (503, 503)
    failures.clear()
    servers.wait_until(lambda: raw(client, "GET", "/health").status == 200)
    assert statuses() == (200, 200)


def test_a_request_that_runs_out_of_memory_leaves_the_server_healthy(
    serving, make_worker, model, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("kvgraft"), "disabled", True)  # pytest would keep the traceback.
    held = []

    def allocate(module, arguments, output):
        if any(tensor() is not None for tensor in held):
            raise MemoryError
        if is_serving and output.shape[1] > 2:
            held.append(weakref.ref(output))
            raise MemoryError

    is_serving = False
    model.get_input_embeddings().register_forward_hook(allocate)
    client = serving(make_worker(model, tiny_tokenizer()))
    is_serving = True
    assert raw(client, "POST", "/v1/chat/completions", json=CHAT).status == 500
    assert raw(client, "GET", "/health").status == 200
