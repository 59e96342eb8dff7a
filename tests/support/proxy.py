"""A proxy in front of a real S3 server, which injects faults."""

import http.client
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _reply(self, status, headers, body, length):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def _forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        fault = proxy.fault(self)
        if isinstance(fault, int) or fault == "no such key":
            status, code = (404, "NoSuchKey") if fault == "no such key" else (fault, "Injected")
            error = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            return self._reply(status, [], error * (self.command != "HEAD"), len(error))
        if fault in ("empty 404", "empty 403"):  # From a server that dies after its headers, or from a proxy.
            return self._reply(int(fault[-3:]), [], b"", 0)
        if fault == "flip" and body:
            body = body[:-1] + bytes([body[-1] ^ 1])
        # The Host header goes through as it came, since the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream, timeout=60)) as upstream:
            upstream.request(self.command, re.sub("^http://[^/]*", "", self.path), body, headers)
            reply = upstream.getresponse()
            data = reply.read()
        if fault == "flip" and data:
            data = data[:-1] + bytes([data[-1] ^ 1])
        self.close_connection = fault == "cut"
        length = len(data) if self.command != "HEAD" else reply.getheader("Content-Length", 0)
        if fault != "cut" or data:
            self._reply(
                reply.status,
                reply.getheaders(),
                data[: len(data) // 2] if fault == "cut" else data,
                length,
            )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward


class Proxy(ThreadingHTTPServer):
    """`fault(request)` returns None, an HTTP status to answer with, or a name from `_forward`."""

    request_queue_size = 128

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = bucket.port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def fail(self, fault, times, method=None):
        """Inject a fault into the next few requests for chunks. Returns a list of those still to come."""
        left = [fault] * times
        self.fault = lambda r: (
            left.pop() if left and "/chunks/" in r.path and method in (None, r.command) else None
        )
        return left

    def handle_error(self, *_):
        pass  # Killed clients reset their connections.

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()
