"""The model server under load, and as a process."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import urllib3

from kvgraft_worker.core import decoding
from kvgraft_worker.core.learning.counting import LearningPolicy
from tests.support import servers
from tests.support.models import tiny_tokenizer
from tests.support.templates import ASKED, SYSTEM, said

# Without a seed, a reply would now and then end before its twelfth token.
CHAT = {"model": "tiny", "messages": [SYSTEM, ASKED], "max_tokens": 12, "seed": 0}


def raw(client, method, path, **options):
    return urllib3.request(method, str(client.base_url).removesuffix("/v1/") + path, retries=False, **options)


def metric(client, name):
    found = re.search(
        rf"(?m)^kvgraft_model_{re.escape(name)} (.*)$", raw(client, "GET", "/metrics").data.decode()
    )
    return float(found[1]) if found else 0


def test_32_clients_at_once_get_the_replies_that_they_would_get_alone(client, worker):
    chats = [[SYSTEM, said("user", f"Question {number % 11}?")] for number in range(32)]

    def ask(number):
        request = CHAT | {"messages": chats[number], "seed": number}
        if number % 2:
            return client.chat.completions.create(**request).choices[0].message.content
        return "".join(
            c.choices[0].delta.content or "" for c in client.chat.completions.create(**request, stream=True)
        )

    options = {"temperature": 1, "max_new_tokens": 12, "fresh": True}
    alone = [worker.generate(worker.chat(chat), seed=n, **options).text for n, chat in enumerate(chats)]
    with ThreadPoolExecutor(32) as clients:
        assert list(clients.map(ask, range(32))) == alone
    servers.wait_until(lambda: metric(client, 'requests_total{status="200"}') == 32)
    assert metric(client, 'tokens_total{kind="cached"}') > 0


@pytest.fixture
def gate(monkeypatch):
    """The model chooses a token only when it is let, and never ends its reply."""
    gate = threading.Semaphore(0)
    gate.chosen = []
    monkeypatch.setattr(
        decoding.Sampling, "choose", lambda *_: (gate.chosen.append(gate.acquire(timeout=60)), 70)[1]
    )
    return gate


def sent(client, **request):
    """A request whose reply nobody reads."""
    connection, body = (
        socket.create_connection(("127.0.0.1", client.base_url.port)),
        json.dumps(CHAT | request),
    )
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(serving, worker, gate, stream):
    client = serving(worker, waiting=1)
    with sent(client, stream=stream, max_tokens=500):
        servers.wait_until(lambda: metric(client, "first_token_seconds_count") == 1)
        with sent(client, stream=stream):
            servers.wait_until(lambda: metric(client, "requests_queued") == 2)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                client.chat.completions.create(**CHAT)
            assert raw(client, "GET", "/health").status == 200
        servers.wait_until(lambda: metric(client, "requests_queued") == 1)
    servers.wait_until(lambda: metric(client, 'requests_total{status="499"}') == 2)
    gate.release(1000)
    assert client.chat.completions.create(**CHAT).usage.completion_tokens == 12
    assert len(gate.chosen) == 1 + 12


def test_a_failure_in_a_stream_reaches_the_client_and_the_server_goes_on(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decoding.Sampling, "choose", lambda sampling, *_: 70 // (sampling.max_new_tokens != 12))
        with pytest.raises(openai.APIError, match="the server failed"):
            list(client.chat.completions.create(**CHAT, stream=True))
    assert client.chat.completions.create(**CHAT).choices


def test_bad_bodies_get_openais_error_form(client):
    large = json.dumps(CHAT | {"user": "x" * 100_000}).encode()
    for body, status in (
        (b"{", 400),
        (b"[]", 400),
        (b'{"messages": "\xff"}', 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (b'{"messages":' + b"[" * 50_000, 400),
        (large, 413),
        (iter([large[:60_000], large[60_000:]]), 413),
    ):
        reply = raw(client, "POST", "/v1/chat/completions", body=body)
        assert (reply.status, reply.json()["error"]["type"]) == (status, "invalid_request_error")
    assert (
        raw(client, "POST", "/v1/embeddings").json()["error"]["message"] == "Not Found: POST /v1/embeddings"
    )


def test_a_key_is_checked_and_without_one_web_pages_are_kept_out(serving, worker, client):
    locked = serving(worker, key="secret")
    assert locked.models.list().data and raw(locked, "GET", "/health").status == 200
    for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
        for method, path in (("GET", "/v1/models"), ("POST", "/v1/completions")):
            assert raw(locked, method, path, headers=headers).status == 401
    for headers in ({"Host": "example.com"}, {"Origin": "https://example.com"}, {"Origin": "null"}):
        assert raw(client, "POST", "/v1/chat/completions", json=CHAT, headers=headers).status == 403


def test_the_command_refuses_what_cannot_work(cli, model_folder):
    command = ["serve-model", "--model", model_folder, "--listen"]
    cli(*command, "0.0.0.0:0").refused(2, "API key")
    cli(*command, "127.0.0.1:0", "--api-key", " ").refused(2, "API key")
    cli(*command, "127.0.0.1:0", "--preload", "absent:v1").refused(3, "absent")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli(*command, f"127.0.0.1:{taken.getsockname()[1]}").refused(1, "cannot listen")


@pytest.mark.slow
def test_it_drains_on_sigterm_and_a_seed_gives_the_same_bytes_after_a_restart(cli, model_folder, tmp_path):
    flags = ["--model", model_folder, "--step", 16]
    request = CHAT | {"seed": 7, "max_tokens": 300, "logit_bias": {"2": -100}}
    (tmp_path / "chat.json").write_text(json.dumps(request))
    replies = []
    for grafts in (False, True):
        with servers.ModelServer(tmp_path / "server", *flags, "--served-name", "tiny") as server:
            client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
            with ThreadPoolExecutor(2) as clients:
                asked = [clients.submit(client.chat.completions.create, **request) for _ in range(2)]
                servers.wait_until(lambda c=client: metric(c, "requests_queued") == 2)
                server.process.send_signal(signal.SIGTERM)
                replies += [reply.result() for reply in asked]
            assert server.process.wait(30) == 0
        assert min(reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies[-2:]) == grafts
        assert cli("deposit", "--request", "chat.json", *flags).code == 0
    assert len({(r.choices[0].message.content, r.kvgraft["logits_sha256"]) for r in replies}) == 1
    assert {reply.usage.completion_tokens for reply in replies} == {300}


def test_a_system_prompt_that_users_share_is_learned_and_their_words_are_not(
    serving, make_worker, model, registry
):
    def ask(client, number, **extension):
        messages = [
            {"role": "system", "content": "Be on time. " * 9},
            {"role": "user", "content": f"{number} secrets"},
        ]
        reply = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=1, extra_body={"kvgraft": extension}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    first, second, builder = (make_worker(model, tiny_tokenizer()) for _ in range(3))
    registry.namespaces.set_learning(True)
    client = serving(first, learn=LearningPolicy(tokens=64))
    for number in range(3):
        ask(client, number)
    [entry] = servers.wait_until(registry.wanted.list)
    [resolved] = registry.connection.resolver.resolve(builder.deposit_wanted().digest)
    text = tiny_tokenizer().decode([token for segment in resolved.segments() for token in segment])
    assert "Be on time. " * 9 in text and "secrets" not in text
    assert ask(serving(second), 7) == entry.tokens
