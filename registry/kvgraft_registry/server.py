"""The service over gRPC, with health and reflection. A replica keeps no state that another needs."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvgraft.errors import InvalidInput, KvgraftError, Unauthenticated, Unreachable
from kvgraft.transport import ERROR_TRAILER, MESSAGE_OPTIONS, SERVICE
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry import ownership, service, tokens
from kvgraft_registry.access import ANYONE, Caller, RateLimiter
from kvgraft_registry.call import Call
from kvgraft_registry.database import Database, now
from kvgraft_registry.settings import Settings
from kvgraft_registry.stores import Store

_log = logging.getLogger(__name__)

_HEALTH_SECONDS = 5
_LONGEST_DETAILS = 1500


@dataclass(frozen=True, slots=True)
class Tls:
    certificate: bytes
    key: bytes = field(repr=False)


def _parse(name: str, data: bytes) -> Any:
    try:
        return getattr(pb, f"{name}Request").FromString(data)
    except DecodeError:
        raise InvalidInput(f"the message is not a {name}Request") from None


class Server:
    def __init__(self, database: Database, store: Store, settings: Settings) -> None:
        self._database = database
        self._store = store
        self._settings = settings
        self._limiter = RateLimiter(settings.calls_per_second)
        self._stopping = threading.Event()
        self._health = health.HealthServicer()
        # With SO_REUSEPORT a second server on the same port would start, and take half the calls.
        options = [*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(settings.threads, "kvgraft-call"), options=options)
        methods = pb.DESCRIPTOR.services_by_name["RegistryService"].methods
        handlers = {method.name: self._handler(method.name) for method in methods}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def start(self, address: str, tls: Tls | None) -> int:
        """Listen, and return the port."""
        try:
            if tls:
                credentials = grpc.ssl_server_credentials([(tls.key, tls.certificate)])
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise KvgraftError(
                f"cannot listen on {address}: it is in use, or is not this machine's"
            ) from None
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()
        threading.Thread(target=self._watch_health, daemon=True).start()
        return port

    def stop(self) -> None:
        """Take no more calls, and let those under way finish."""
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        self._server.stop(self._settings.stop_seconds).wait()
        self._database.close()

    def _watch_health(self) -> None:
        """The service is healthy while its database and store answer. The empty name only means alive."""
        healthy = True
        while not self._stopping.wait(_HEALTH_SECONDS):
            try:
                with self._database.read() as db:
                    now(db)
                self._store.get(ownership.MARKER, 1)
            except KvgraftError as error:
                if healthy:
                    _log.warning("not serving: %s", error)
                healthy = False
            else:
                if not healthy:
                    _log.warning("serving again")
                healthy = True
            self._health.set(SERVICE, "SERVING" if healthy else "NOT_SERVING")  # type: ignore[arg-type]

    def _caller(self, context: grpc.ServicerContext) -> Caller:
        host = context.peer().rpartition(":")[0]
        if not self._settings.authenticate:
            self._limiter.admit(host)
            return ANYONE
        header = dict(context.invocation_metadata()).get("authorization", "")
        try:
            caller = tokens.authenticate(self._database, str(header).removeprefix("Bearer "))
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
        started, owner, failure = time.perf_counter(), "-", None
        if not context.is_active():  # It waited in the queue past its deadline.
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the registry is busy")
        try:
            caller = self._caller(context)
            owner = caller.owner
            yield Call(self._database, self._store, self._settings, caller, local=False)
        except KvgraftError as error:
            failure = error
        except grpc.RpcError:
            context.abort(grpc.StatusCode.CANCELLED, "the caller went away")
        except Exception:
            _log.exception("%s failed", name)
            failure = KvgraftError(f"the registry failed in {name}: its log has the cause")
        milliseconds = (time.perf_counter() - started) * 1000
        if failure is None:
            _log.debug("%s by %r: OK in %.0f ms", name, owner, milliseconds)
            return
        _log.info(
            "%s by %r: %s in %.0f ms: %r", name, owner, failure.status, milliseconds, str(failure)[:300]
        )
        context.set_trailing_metadata(((ERROR_TRAILER, type(failure).__name__),))
        context.abort(grpc.StatusCode[failure.status], str(failure)[:_LONGEST_DETAILS])

    def _handler(self, name: str) -> "grpc.RpcMethodHandler[Any, Any]":
        # Messages arrive as bytes, so that a stranger's are never parsed.
        def unary(data: bytes, context: grpc.ServicerContext) -> bytes:
            with self._calling(name, context) as call:
                return service.unary(call, _parse(name, data)).SerializeToString()

        def upload(stream: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with self._calling(name, context) as call:
                return service.write_chunk(call, (_parse(name, data) for data in stream)).SerializeToString()

        def download(data: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._calling(name, context) as call:
                replies = service.read_chunk(call, _parse(name, data))
            return (reply.SerializeToString() for reply in replies)

        if name == "WriteChunk":
            return grpc.stream_unary_rpc_method_handler(upload)
        if name == "ReadChunk":
            return grpc.unary_stream_rpc_method_handler(download)
        return grpc.unary_unary_rpc_method_handler(unary)
