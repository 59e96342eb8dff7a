"""The service over gRPC, with health and reflection. A replica keeps no state that another needs."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft.rpc.grpc_service import ERROR_TRAILER, MESSAGE_OPTIONS, REQUEST_ID, SERVICE
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base import logging_setup
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog import learning, wanted
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.handlers import ownership
from kvgraft_registry.handlers.dispatcher import CallerLeft, Dispatcher, RemoteCaller
from kvgraft_registry.server.health import Health
from kvgraft_registry.server.metrics import Metrics
from kvgraft_registry.server.tls import Tls
from kvgraft_registry.stores import Store

_LONGEST_DETAILS = 1500
_OPTIONS = [
    *MESSAGE_OPTIONS,
    # With SO_REUSEPORT a second server on the same port would start, and take half the calls.
    ("grpc.so_reuseport", 0),
    # Clients then connect again, and so reach the replicas that were added. Calls under way go on.
    ("grpc.max_connection_age_ms", 300_000),
]


def _listen(server: grpc.Server, host: str, port: int, tls: Tls | None = None) -> int:
    address = f"{host}:{port}"
    try:
        port = (
            server.add_secure_port(address, tls.credentials()) if tls else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise KvgraftError(f"cannot listen on {address}: it is in use, or is not this machine's") from None
    server.start()
    return port


def _parsed(method: str, messages: Iterable[bytes]) -> Iterator[Any]:
    try:
        yield from map(getattr(pb, f"{method}Request").FromString, messages)
    except DecodeError:
        raise InvalidInput(f"the message is not a {method}Request") from None
    except grpc.RpcError:
        raise CallerLeft from None


class Server:
    """Each method that listens returns its port."""

    def __init__(self, database: Database, store: Store, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._metrics = Metrics()
        self._dispatcher = Dispatcher(database, store, settings, self._metrics)
        checks = {"database": self._ask_database, "store": lambda: store.get(ownership.MARKER, 1)}
        self._health = Health(checks, self._metrics.dependency)
        self._closers: list[Callable[[], object]] = [database.close]
        self._server = self._with_health(settings.threads)
        methods = pb.DESCRIPTOR.services_by_name["RegistryService"].methods
        handlers = {method.name: self._handler(method.name) for method in methods}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def _with_health(self, threads: int) -> grpc.Server:
        server = grpc.server(ThreadPoolExecutor(threads, "kvgraft-call"), options=_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health.servicer, server)
        return server

    def _ask_database(self) -> None:
        with self._database.read() as db:
            self._metrics.queued(wanted.lengths(db) if learning.exists(db) else {})

    def start(self, host: str, port: int, tls: Tls | None) -> int:
        port = _listen(self._server, host, port, tls)
        self._health.start()
        return port

    def serve_health(self, host: str, port: int) -> int:
        """For a kubelet, whose probes have no TLS and must not queue behind calls."""
        probes = self._with_health(2)
        self._closers.append(lambda: probes.stop(None))
        return _listen(probes, host, port)

    def serve_metrics(self, host: str, port: int) -> int:
        port, stop = self._metrics.serve(host, port)
        self._closers.append(stop)
        return port

    def stop(self) -> None:
        """Turn unready, drain, take no more calls, and let those under way finish."""
        self._health.stop()
        time.sleep(self._settings.drain_seconds)
        self._server.stop(self._settings.stop_seconds).wait()
        for close in self._closers:
            close()

    def _answer(self, name: str, messages: Iterable[bytes], context: grpc.ServicerContext) -> Any:
        headers = dict(context.invocation_metadata())
        token = str(headers.get("authorization", "")).removeprefix("Bearer ")
        with logging_setup.request(headers.get(REQUEST_ID)) as request_id:
            remote = RemoteCaller(context.peer().rpartition(":")[0], token, request_id, context.is_active())
            context.set_trailing_metadata(((REQUEST_ID, request_id),))
            try:
                return self._dispatcher.dispatch(name, _parsed(name, messages), remote)
            except KvgraftError as error:
                if not isinstance(error, CallerLeft):
                    context.set_trailing_metadata(
                        ((REQUEST_ID, request_id), (ERROR_TRAILER, type(error).__name__))
                    )
                context.abort(grpc.StatusCode[error.status], str(error)[:_LONGEST_DETAILS])

    def _handler(self, name: str) -> "grpc.RpcMethodHandler[Any, Any]":
        def unary(data: bytes, context: grpc.ServicerContext) -> Any:
            return self._answer(name, [data], context).SerializeToString()

        def upload(stream: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            return self._answer(name, stream, context).SerializeToString()

        def download(data: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            return (reply.SerializeToString() for reply in self._answer(name, [data], context))

        if name == "WriteChunk":
            return grpc.stream_unary_rpc_method_handler(upload)
        if name == "ReadChunk":
            return grpc.unary_stream_rpc_method_handler(download)
        return grpc.unary_unary_rpc_method_handler(unary)
