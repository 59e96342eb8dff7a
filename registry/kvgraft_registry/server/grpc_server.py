"""The service over gRPC, with health and reflection. A replica keeps no state that another needs."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvgraft.errors import InvalidInput, KvgraftError, Unauthenticated, Unreachable
from kvgraft.rpc.grpc_service import ERROR_TRAILER, MESSAGE_OPTIONS, REQUEST_ID, SERVICE
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base import logging_setup
from kvgraft_registry.base.access import ANYONE, Caller, RateLimiter
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.database import Database, now
from kvgraft_registry.handlers import dispatcher, ownership, tokens
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.server.health import Health
from kvgraft_registry.server.metrics import Metrics
from kvgraft_registry.server.tls import Tls
from kvgraft_registry.stores import Store

_log = logging.getLogger(__name__)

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


def _parse(name: str, data: bytes) -> Any:
    try:
        return getattr(pb, f"{name}Request").FromString(data)
    except DecodeError:
        raise InvalidInput(f"the message is not a {name}Request") from None


class Server:
    """Each method that listens returns its port."""

    def __init__(self, database: Database, store: Store, settings: Settings) -> None:
        self._database = database
        self._store = store
        self._settings = settings
        self._limiter = RateLimiter(settings.calls_per_second)
        self._metrics = Metrics()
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
            now(db)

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

    def _caller(self, context: grpc.ServicerContext, headers: Mapping[str, object]) -> Caller:
        host = context.peer().rpartition(":")[0]
        if not self._settings.authenticate:
            self._limiter.admit(host)
            return ANYONE
        secret = str(headers.get("authorization", "")).removeprefix("Bearer ")
        try:
            caller = tokens.authenticate(self._database, secret)
        except Unauthenticated:
            self._limiter.admit(host)
            raise
        except KvgraftError as error:
            _log.warning("cannot check a token: %s", error)
            raise Unreachable("the registry cannot use its catalog") from None
        self._limiter.admit(caller.token)
        return caller

    @contextmanager
    def _calling(self, name: str, context: grpc.ServicerContext) -> Iterator[Call]:
        headers = dict(context.invocation_metadata())
        started, owner, status, details = time.perf_counter(), None, "OK", None
        with logging_setup.request(headers.get(REQUEST_ID)) as request:
            trailers = [(REQUEST_ID, request)]
            try:
                if not context.is_active():  # It waited in the queue past its deadline.
                    raise grpc.RpcError
                caller = self._caller(context, headers)
                owner = caller.owner
                yield Call(self._database, self._store, self._settings, caller, False, self._metrics)
            except grpc.RpcError:
                status, details = "CANCELLED", "the caller gave up waiting"
            except Exception as error:
                if not isinstance(error, KvgraftError):
                    _log.exception("%s failed", name)
                    error = KvgraftError(
                        f"the registry failed in {name}: its log has the cause, at {request}"
                    )
                status, details = error.status, str(error)[:_LONGEST_DETAILS]
                trailers.append((ERROR_TRAILER, type(error).__name__))
            self._record(name, owner, status, details, time.perf_counter() - started)
        context.set_trailing_metadata(tuple(trailers))
        if details is not None:
            context.abort(grpc.StatusCode[status], details)

    def _record(self, name: str, owner: str | None, status: str, details: str | None, seconds: float) -> None:
        self._metrics.called(name, status, seconds)
        level = logging.DEBUG if details is None else logging.INFO
        if _log.isEnabledFor(level):
            said = f"{name} by {owner or '-'!r}: {status} in {seconds * 1000:.0f} ms"
            fields = {"method": name, "owner": owner, "status": status, "seconds": round(seconds, 4)}
            _log.log(level, "%s", f"{said}: {details[:300]!r}" if details else said, extra={"fields": fields})

    def _handler(self, name: str) -> "grpc.RpcMethodHandler[Any, Any]":
        # Messages arrive as bytes, so that a stranger's are never parsed.
        def unary(data: bytes, context: grpc.ServicerContext) -> bytes:
            with self._calling(name, context) as call:
                return dispatcher.unary(call, _parse(name, data)).SerializeToString()

        def upload(stream: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with self._calling(name, context) as call:
                return dispatcher.write_chunk(
                    call, (_parse(name, data) for data in stream)
                ).SerializeToString()

        def download(data: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._calling(name, context) as call:
                replies = dispatcher.read_chunk(call, _parse(name, data))
            return (reply.SerializeToString() for reply in replies)

        if name == "WriteChunk":
            return grpc.stream_unary_rpc_method_handler(upload)
        if name == "ReadChunk":
            return grpc.unary_stream_rpc_method_handler(download)
        return grpc.unary_unary_rpc_method_handler(unary)
