"""A TCP link to a server on loopback, which can be slowed to a trickle."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.socket() as upstream:
            # Left to grow, this buffer could hold the rest of a graft by the time that a fault strikes.
            upstream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
            upstream.connect(("127.0.0.1", self.server.upstream))
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(self.request, upstream, False), daemon=True).start()
            self._pump(upstream, self.request, True)

    def _pump(self, source, target, is_reply):
        link = self.server
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if is_reply:
                    link.count(len(data))
                while is_reply and data and (rate := link.rate):
                    time.sleep(0.1)
                    target.sendall(data[: rate // 10])
                    data = data[rate // 10 :]
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Link(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.port = upstream, self.server_address[1]
        self.rate = 0
        """Bytes a second in each connection's replies, or 0 for no limit."""
        self.replied = 0
        self._lock, self._trigger = threading.Lock(), None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def after(self, size, action):
        """Run an action once, before the replies go more than `size` bytes further."""
        self._trigger = self.replied + size, action

    def count(self, size):
        with self._lock:
            self.replied += size
            if self._trigger and self.replied > self._trigger[0]:
                action, self._trigger = self._trigger[1], None
                action()

    @contextmanager
    def trickling(self, rate=50):
        self.rate = rate
        try:
            yield
        finally:
            self.rate = 0

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()
