"""Real servers on loopback, started and stopped by the tests."""

import datetime
import ipaddress
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families

from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.embedded import EmbeddedService
from tests.support import preloaded

ROOT = Path(__file__).parents[2]
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": "tester-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name):
    path = ROOT / ".servers" / "bin" / name
    if not path.exists():
        unavailable("the test servers are not installed: put micromamba on PATH, and run `make test`")
    return str(path)


def free_port():
    """Below the range that outgoing connections use, so that it stays free across a restart."""
    while True:
        with socket.socket() as probe:
            port = 10_000 + secrets.randbelow(20_000)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def wait_until(ready, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := ready():
                return result
            problem = None
        except Exception as error:
            problem = error
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting") from problem
        time.sleep(0.1)


@contextmanager
def frozen(pid):
    """Stops a process and its children, as SIGSTOP does."""
    with ExitStack() as stack:
        parent = psutil.Process(pid)
        parent.suspend()
        stack.callback(parent.resume)
        for child in parent.children():
            with suppress(psutil.NoSuchProcess):
                child.suspend()
                stack.callback(child.resume)
        # The signal takes a moment, in which a server can send megabytes.
        wait_until(lambda: parent.status() == psutil.STATUS_STOPPED)
        yield


class _Process:
    """`inside` is a command that runs another, such as in a network namespace."""

    quit_signal = signal.SIGKILL

    def __init__(self, folder, inside=()):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "log"
        self.inside = list(inside)

    @property
    def pid(self):
        return preloaded.pid_of(self.process)

    def _spawn(self, command, stdout=None, popen=subprocess.Popen, **environment):
        with self.log.open("a") as log:
            self.process = popen(
                [*self.inside, *map(str, command)],
                env={**os.environ, **CREDENTIALS, **environment},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
            )

    def stop(self, how=None):
        self.process.send_signal(how or self.quit_signal)
        self.process.communicate(timeout=60)
        return self.process.returncode

    @contextmanager
    def frozen(self):
        """It keeps its connections, and answers nothing."""
        with frozen(self.pid):
            yield

    @contextmanager
    def killed(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            if hasattr(self, "process"):
                self.stop()
            raise
        return self

    def __exit__(self, *failure):
        if self.process.poll() is None:
            self.stop()


class Postgres(_Process):
    quit_signal = signal.SIGQUIT  # An immediate shutdown: it starts again as after a crash.

    def __init__(self, folder, inside=()):
        # It refuses to run as root. In a user namespace it has another id, and can still read these files.
        not_root = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
        super().__init__(folder, [*inside, *not_root])
        self.port = free_port()
        command = [program("initdb"), "-D", self.folder / "data", "-U", "kvgraft", "-A", "trust", "--no-sync"]
        subprocess.run([*not_root, *command, "-E", "UTF8", "--locale=C"], check=True, capture_output=True)

    def url(self, name="postgres"):
        return f"postgresql://kvgraft:database-password@127.0.0.1:{self.port}/{name}"

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        settings.append("wal_keep_size=512MB")  # Or a crash could recycle what a standby has yet to read.
        self._spawn([program("postgres"), "-D", "data", "-p", self.port, *(f"--{s}" for s in settings)])
        ready = [
            *self.inside,
            program("pg_isready"),
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            "kvgraft",
        ]
        wait_until(lambda: subprocess.run(ready).returncode == 0)

    def follow(self, primary):
        """Start again as a synchronous standby, from a new copy of the primary."""
        shutil.rmtree(self.folder / "data")
        command = [program("pg_basebackup"), "-d", primary.url(), "-D", self.folder / "data", "-R", "-N"]
        subprocess.run([*self.inside, *command, "-c", "fast"], check=True, capture_output=True)
        self.start()
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.sql("SELECT pg_reload_conf()")
        primary.wait_for_standby()

    def wait_for_standby(self):
        [end] = self.sql("SELECT pg_current_wal_flush_lsn()::text")
        query = f"SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= '{end}'"
        wait_until(lambda: self.sql(query)[0])

    def sql(self, statement):
        """Returns its first row, if any."""
        import psycopg  # Not at the top: a GPU check runs without it.

        with psycopg.connect(self.url(), autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.description and cursor.fetchone()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)


class PgBouncer(_Process):
    """In transaction mode, and dealing its few sessions out in turn, so that no client keeps one."""

    def __init__(self, folder, postgres):
        super().__init__(folder, postgres.inside)
        self.port, self.sql, self._postgres = free_port(), postgres.sql, postgres
        settings = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings |= {"auth_type": "any", "pool_mode": "transaction", "server_round_robin": 1}
        settings |= {"default_pool_size": 8, "max_client_conn": 500, "server_idle_timeout": 5}
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port} user=kvgraft", "[pgbouncer]"]
        (self.folder / "ini").write_text(
            "\n".join([*lines, *(f"{k} = {v}" for k, v in settings.items()), ""])
        )

    def start(self):
        command = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        self._spawn([command or unavailable("PgBouncer is not installed"), "ini"])
        wait_until(lambda: "process up" in self.log.read_text())

    def new_database(self):
        return self._postgres.new_database().replace(f":{self._postgres.port}/", f":{self.port}/")


class Pair:
    """A primary and its synchronous standby."""

    def __init__(self, folder, stack):
        self.servers = [stack.enter_context(Postgres(folder / f"postgres{n}")) for n in range(2)]
        self.servers[1].stop()
        self.servers[1].follow(self.servers[0])

    def sql(self, statement):
        return self.servers[0].sql(statement)

    def new_database(self):
        name = self.servers[0].new_database().rpartition("/")[2]
        hosts = "host=127.0.0.1,127.0.0.1&port=" + ",".join(str(server.port) for server in self.servers)
        return f"postgresql://kvgraft@/{name}?{hosts}&target_session_attrs=read-write"

    def fail_over(self):
        """The primary crashes, and comes back as the standby."""
        primary, standby = self.servers
        try:
            primary.wait_for_standby()
        except TimeoutError:
            raise RuntimeError(f"the standby does not catch up: {standby.log.read_text()[-1500:]}") from None
        primary.stop()
        standby.sql("SELECT pg_promote()")
        primary.follow(standby)
        self.servers.reverse()


class _Bucket(_Process):
    def __init__(self, folder, inside=(), host="127.0.0.1", **environment):
        super().__init__(folder, inside)
        self.host, self.port, self.environment = host, free_port(), environment
        # With a domain, MinIO would read a bucket's name out of the address 127.0.0.1.
        self.endpoint = f"http://{'localhost' if 'MINIO_DOMAIN' in environment else '127.0.0.1'}:{self.port}"
        import boto3  # Not at the top: a GPU check runs without it.
        from botocore.config import Config

        config = Config(
            s3={"addressing_style": "path"},
            request_checksum_calculation="when_required",
            retries={"max_attempts": 0},
        )
        keys = CREDENTIALS["AWS_ACCESS_KEY_ID"], CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
        self.client = boto3.Session(
            *keys, region_name=environment.get("MINIO_SITE_REGION", "us-east-1")
        ).client("s3", endpoint_url=self.endpoint, config=config)

    def _make_bucket(self):
        wait_until(
            lambda: self.client.list_buckets()["Buckets"] or self.client.create_bucket(Bucket="bucket")
        )
        wait_until(lambda: self.client.put_object(Bucket="bucket", Key="ready", Body=b"x"))

    def new_store(self):
        return f"s3://bucket/{secrets.token_hex(4)}"

    def keys(self, store):
        """The chunk objects under a store, as its catalog names them."""
        prefix = store.removeprefix("s3://bucket/") + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="bucket", Prefix=prefix + "chunks/"
        )
        return {found["Key"].removeprefix(prefix) for page in pages for found in page.get("Contents", ())}


class Minio(_Bucket):
    def start(self):
        (self.folder / "data/bucket").mkdir(parents=True, exist_ok=True)
        self._spawn(
            [
                program("minio"),
                "server",
                "data",
                "--address",
                f"{self.host}:{self.port}",
                "--certs-dir",
                "certs",
            ],
            MINIO_ROOT_USER=CREDENTIALS["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
            MINIO_KMS_SECRET_KEY="test-key:" + "A" * 43 + "=",
            MINIO_UPDATE="off",
            **self.environment,
            MINIO_BROWSER="off",
        )
        if self.inside:
            wait_until(lambda: "API:" in self.log.read_text())
        else:
            self._make_bucket()


def seaweed_ports(s3=None):
    """Flags for free ports, the master's first, and the S3 port."""
    s3, kinds = s3 or free_port(), ("", ".grpc")
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in kinds]
    return [*ports, f"-s3.port={s3}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"], s3


class Seaweed(_Bucket):
    def start(self):
        ports = seaweed_ports(self.port)[0]
        addresses = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        self._spawn(
            [
                program("weed"),
                "server",
                "-s3",
                "-dir=.",
                "-master.volumeSizeLimitMB=256",
                "-volume.max=50",
                *addresses,
                *ports,
            ]
        )
        self._make_bucket()


class Replica(_Process):
    """`kvgraft serve`, in a process of its own."""

    interpreter = None
    """What it is forked from, in tests. Benchmarks measure an ordinary process."""

    def __init__(self, folder, *flags, inside=(), host="127.0.0.1", **environment):
        super().__init__(folder, inside)
        self.flags = ["--listen", f"{host}:{free_port()}", *flags]
        self.environment = {"KVGRAFT_HOME": str(self.folder / "home"), **environment}
        self.database = flags[flags.index("--database") + 1] if "--database" in flags else None

    def start(self):
        arguments = ["-m", "kvgraft_cli", "serve", "--json", *self.flags]
        if self.interpreter and not self.inside:
            self._spawn(arguments, subprocess.PIPE, self.interpreter.popen, **self.environment)
        else:
            self._spawn([sys.executable, *arguments], subprocess.PIPE, **self.environment)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(self.log.read_text()[-2000:])
        self.facts = json.loads(line)
        self.address = self.facts["address"]

    def token(self, grants, owner="tester", lifetime=0):
        """Made as the first one is: on the server's own machine."""
        with closing(EmbeddedService(self.folder / "home/registry", database=self.database)) as service:
            request = pb.CreateTokenRequest(owner=owner, grants=grants, lifetime_seconds=lifetime)
            return service.call(request, pb.CreateTokenResponse).secret


class ModelServer(_Process):
    """`kvgraft serve-model`, in a process of its own."""

    def __init__(self, folder, *flags, python=sys.executable, **environment):
        super().__init__(folder)
        self._command = [
            python,
            "-m",
            "kvgraft_cli",
            "serve-model",
            "--listen",
            "127.0.0.1:0",
            "--json",
            *flags,
        ]
        self._environment = environment

    def start(self):
        self._spawn(self._command, subprocess.PIPE, **self._environment)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(self.log.read_text()[-2000:])
        self.url, self.model = (json.loads(line)[name] for name in ("url", "model"))


def scrape(replica):
    families = text_string_to_metric_families(urllib3.request("GET", replica.facts["metrics"]).data.decode())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([s.name.removeprefix("kvgraft_"), *s.labels.values()]): s.value for s in samples}


def on_s3(bucket, store=None, endpoint=None):
    return ["--store", store or bucket.new_store(), "--s3-endpoint", endpoint or bucket.endpoint]


def certificate(folder, address="127.0.0.1"):
    """A self-signed certificate, as flags for `serve`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvgraft test")])
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), False
    )
    pem = serialization.Encoding.PEM
    (folder / "tls.crt").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return ["--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]
