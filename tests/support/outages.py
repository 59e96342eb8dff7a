"""A real registry, database and bucket, each of which can be stopped, killed or slowed."""

import itertools
from contextlib import ExitStack, contextmanager

from tests.support import servers
from tests.support.link import Link

PARTS, FAULTS, MOMENTS = (
    ("registry", "database", "bucket"),
    ("stopped", "killed", "slowed"),
    ("before", "during"),
)
CASES = list(itertools.product(PARTS, FAULTS, MOMENTS))


class Deployment(ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        with ExitStack() as stack:
            postgres = stack.enter_context(servers.Postgres(folder / "postgres"))
            minio = stack.enter_context(servers.Minio(folder / "minio"))
            database, bucket = (stack.enter_context(Link(server.port)) for server in (postgres, minio))
            flags = [
                *flags,
                *(
                    "--no-auth",
                    "--database",
                    postgres.url().replace(f":{postgres.port}", f":{database.port}"),
                ),
                *servers.on_s3(minio, endpoint=f"http://127.0.0.1:{bucket.port}"),
            ]
            replica = stack.enter_context(servers.Replica(folder / "replica", *flags))
            registry = stack.enter_context(Link(int(replica.address.rpartition(":")[2])))
            self.push(stack.pop_all())
        self.address = f"grpc://127.0.0.1:{registry.port}"
        self.servers = dict(zip(PARTS, (replica, postgres, minio), strict=True))
        self.links = dict(zip(PARTS, (registry, database, bucket), strict=True))

    def broken(self, part, fault):
        server = self.servers[part]
        return {"stopped": server.frozen, "killed": server.killed, "slowed": self.links[part].trickling}[
            fault
        ]()

    @contextmanager
    def breaking(self, part, fault, moment, worker, size):
        """`during` is once the lookup has hit and, for the bucket, half of `size` bytes have come."""
        with ExitStack() as stack:

            def strike():
                stack.enter_context(self.broken(part, fault))

            connection = worker.registry.connection
            honest = connection.resolver.source

            def source(*arguments):
                del connection.resolver.source
                strike()
                return honest(*arguments)

            if moment == "before":
                strike()
            elif part == "bucket":
                self.links["bucket"].after(size // 2, strike)
            else:
                connection.resolver.source = source
            yield
