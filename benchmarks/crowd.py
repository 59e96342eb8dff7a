"""Many clients in one lean process, and the barest server that they could call."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psycopg

from kvgraft.base import backoff
from kvgraft.rpc.grpc_service import SERVICE
from kvgraft.v1 import registry_pb2 as pb

_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


def _channel(registry_address):
    return grpc.aio.insecure_channel(registry_address.removeprefix("grpc://"), _OWN_CONNECTION)


def look_up(address, metadata, requests, clients, seconds):
    """Each client has a connection, and asks again when it is answered. It backs off if it is told to.

    Returns the answers a second, and the refusals, after a second of warming up.
    """
    queue, start, counts = itertools.cycle(requests), time.monotonic() + 1, [0, 0]

    async def client():
        async with _channel(address) as channel:
            call = channel.unary_unary(f"/{SERVICE}/LookupPrefix", None, pb.LookupPrefixResponse.FromString)
            refusals = 0
            while time.monotonic() < start + seconds:
                data, held = next(queue)
                try:
                    if (await call(data, metadata=metadata)).matched_steps != held and held:
                        raise AssertionError("a lookup matched the wrong number of steps")
                    refusals = 0
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                        raise
                    await asyncio.sleep(backoff.pause(refusals))
                    refusals += 1
                counts[bool(refusals)] += start <= time.monotonic() < start + seconds

    async def run():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(run())
    return counts[0] / seconds, counts[1] / seconds


def watch(address, metadata, clients, seconds):
    """Returns the messages that were heard."""
    request, heard = pb.WatchRequest(namespace="default").SerializeToString(), itertools.count()

    async def client():
        async with _channel(address) as channel:
            async for _ in channel.unary_stream(f"/{SERVICE}/Watch")(request, metadata=metadata):
                next(heard)

    async def run():
        done, _ = await asyncio.wait([asyncio.create_task(client()) for _ in range(clients)], timeout=seconds)
        for task in done:
            task.result()

    asyncio.run(run())
    return next(heard)


def serve_bare(url, port):
    """No token, no bisection, no manifest and no metrics: one prepared SELECT on the steps' primary key."""
    own = threading.local()

    def lookup(request, context):
        if not hasattr(own, "db"):
            own.db = psycopg.connect(url, autocommit=True)
        query = "SELECT artifact FROM steps WHERE namespace = %s AND key = %b LIMIT 1"
        values = request.namespace, bytes.fromhex(request.step_keys[0][7:])
        return pb.LookupPrefixResponse(
            matched_steps=len(own.db.execute(query, values, prepare=True).fetchone())
        )

    handler = grpc.unary_unary_rpc_method_handler(
        lookup, pb.LookupPrefixRequest.FromString, pb.LookupPrefixResponse.SerializeToString
    )
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(SERVICE, {"LookupPrefix": handler})]
    )
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()
