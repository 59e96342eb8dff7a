"""Calls to an issuer that misbehaves. tests/registry/callers/test_oidc.py has a real one."""

import gzip
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import jwt
import pytest

import kvgraft
from kvgraft.base import openid
from kvgraft.operations.access import device_flow
from tests.support import servers

ID_TOKEN = jwt.encode({"iat": 0, "exp": 600}, "k" * 32)


@contextmanager
def scripted(tls=None):
    """A server that gives its `replies` in turn, as (status, body, headers), and keeps the `forms` it got."""
    script = SimpleNamespace(replies=[], forms=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            form = self.rfile.read(int(self.headers.get("content-length", 0)))
            script.forms.append(dict(parse_qsl(form.decode())))
            status, body, *headers = script.replies.pop(0)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        script.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield script
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with scripted() as started:
        yield started


@pytest.mark.parametrize(
    "reply",
    [
        (307, b"", ("Location", "/elsewhere")),
        (503, {"error": "server_error"}),
        (429, {"message": "Too many requests"}),
        (200, b"<html>"),
        (200, []),
        (200, b"[" * 100_000),
        (200, {"id_token": "x" * (2 << 20)}),
        (200, gzip.compress(b'{"id_token": "x"}'), ("Content-Encoding", "gzip")),
    ],
    ids=["redirect", "failure", "gateway", "page", "list", "deep", "long", "compressed"],
)
def test_a_reply_that_is_not_what_was_asked_for_is_an_outage(server, reply):
    issuer = openid.IssuerClient(server.url, "client")
    server.replies = [reply, reply]
    with pytest.raises(kvgraft.Unreachable, match="what was asked for"):
        issuer.fetch(server.url)
    with pytest.raises(kvgraft.Unreachable, match="what was asked for"):
        issuer.refresh(server.url, "secret")
    assert len(server.forms) == 2


@pytest.mark.parametrize("endpoint", [None, 7, "", "ftp://127.0.0.1/token", "https://", "/token"])
def test_an_endpoint_must_be_an_https_url(server, endpoint):
    with pytest.raises(kvgraft.InvalidInput, match="https://"):
        openid.IssuerClient(server.url).refresh(endpoint, "secret")


def test_an_issuer_that_calls_itself_something_else_is_not_used(server):
    server.replies = [(200, {"issuer": server.url + "/other"})]
    with pytest.raises(kvgraft.Unreachable, match="calls itself"):
        openid.IssuerClient(server.url).discover()


def test_loopback_is_not_sent_to_a_proxy(server, monkeypatch):
    with scripted() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        server.replies = [(200, {"keys": []})]
        assert openid.IssuerClient(server.url).fetch(server.url) == {"keys": []}
    assert not proxy.forms


def test_a_private_authority_is_trusted_only_if_it_is_given(tmp_path):
    _, certificate, _, key = servers.certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with scripted(tls) as server:
        server.replies = [(200, {"keys": []})]
        with pytest.raises(kvgraft.Unreachable, match="certificate"):
            openid.IssuerClient(server.url).fetch(server.url)
        assert openid.IssuerClient(server.url, ca_cert=certificate.read_text()).fetch(server.url) == {
            "keys": []
        }


def test_a_renewal_keeps_a_refresh_token_that_is_not_replaced(server):
    server.replies = [(200, {"id_token": ID_TOKEN})]
    tokens = openid.IssuerClient(server.url, "client").refresh(server.url, "a+b&c")
    assert tokens == openid.IssuedTokens(ID_TOKEN, "a+b&c")
    assert server.forms == [{"grant_type": "refresh_token", "refresh_token": "a+b&c", "client_id": "client"}]


def sign_in_by_device(server, monkeypatch, polls, **timing):
    offered = SimpleNamespace(url=server.url, client_id="client", scope="openid")
    monkeypatch.setattr(device_flow, "_choose", lambda *_: offered)
    metadata = dict.fromkeys(["issuer", "device_authorization_endpoint", "token_endpoint"], server.url)
    started = {"device_code": "device", "user_code": "ABCD", "verification_uri": server.url} | timing
    server.replies = [(200, metadata), (200, started), *polls]
    return device_flow.sign_in(None, None, lambda address, code: None)


def test_the_device_flow_waits_slows_down_and_outlasts_an_outage(server, monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    polls = [
        (400, {"error": "authorization_pending"}),
        (400, {"error": "slow_down"}),
        (502, b"Bad gateway"),
        (200, {"id_token": ID_TOKEN, "refresh_token": "again"}),
    ]
    session = sign_in_by_device(server, monkeypatch, polls, interval=2)
    assert (session.id_token, session.refresh_token) == (ID_TOKEN, "again")
    assert pauses == [2, 2, 7, 7]
    assert server.forms[1] == {"scope": "openid", "client_id": "client"}


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((400, {"error": "authorization_pending"}), "the code ran out"),
        ((400, {"error": "access_denied", "error_description": "Not\nyou."}), "gave no token: Not you."),
        ((200, {"access_token": "opaque"}), "has no ID token"),
    ],
)
def test_a_device_flow_that_fails_says_why(server, monkeypatch, reply, words):
    with pytest.raises(kvgraft.Unauthenticated, match=words):
        sign_in_by_device(server, monkeypatch, [reply] * 20, interval=0.01, expires_in=0.05)
