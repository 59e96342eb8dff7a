"""The commands `serve` and `migrate`."""

import json
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kvgraft.base import files, units
from kvgraft.config import endpoints
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput
from kvgraft_cli.common import options, output

if TYPE_CHECKING:
    from kvgraft_registry.catalog.database import Database
    from kvgraft_registry.server.tls import Tls


def _option(name: str, about: str, panel: str | None = None, **more: Any) -> Any:
    variable = "KVGRAFT_" + name.upper().replace("-", "_")
    return Option(f"--{name}", envvar=variable, help=about, rich_help_panel=panel, **more)


def _open(database: str | None, connections: int) -> "Database":
    from kvgraft_registry.catalog.database import Database
    from kvgraft_registry.embedded import CATALOG_FILE

    return Database(database or str(Home().path / "registry" / CATALOG_FILE), connections)


def _tls(certificate: Path | None, key: Path | None) -> "Tls | None":
    from kvgraft_registry.server.tls import Tls

    if bool(certificate) != bool(key):
        raise InvalidInput("TLS needs both --tls-cert and --tls-key")
    return Tls(certificate, key) if certificate and key else None


def _seconds(given: str, flag: str, least: int = 1) -> float:
    seconds = units.duration(given, flag).total_seconds()
    if not least <= seconds <= 7 * 86_400:
        raise InvalidInput(f"{flag} must be from {least}s to 7d")
    return seconds


def serve(
    listen: Annotated[str, _option("listen", "host:port. Port 0 picks a free one.")] = "127.0.0.1:7443",
    database: options.Database = None,
    store: Annotated[
        str | None, _option("store", "s3://bucket/prefix or a folder. Default: the embedded one.")
    ] = None,
    adopt_store: Annotated[
        bool, _option("adopt-store", "Claim a store that lacks this catalog's chunks.")
    ] = False,
    s3_endpoint: Annotated[str | None, _option("s3-endpoint", "For a store other than AWS.", "S3")] = None,
    s3_public_endpoint: Annotated[
        str | None, _option("s3-public-endpoint", "As clients reach it.", "S3")
    ] = None,
    s3_region: Annotated[str | None, _option("s3-region", "Default: AWS's own settings.", "S3")] = None,
    s3_sse: Annotated[
        str | None, _option("s3-sse", "Server-side encryption: AES256 or aws:kms.", "S3")
    ] = None,
    s3_kms_key: Annotated[str | None, _option("s3-kms-key", "The key for aws:kms.", "S3")] = None,
    no_presign: Annotated[bool, _option("no-presign", "Carry all bytes through the registry.", "S3")] = False,
    url_lifetime: Annotated[str, _option("url-lifetime", "Of a presigned URL.", "S3")] = "5m",
    tls_cert: Annotated[Path | None, _option("tls-cert", "A PEM certificate chain.", "Access")] = None,
    tls_key: Annotated[Path | None, _option("tls-key", "Its PEM private key.", "Access")] = None,
    no_auth: Annotated[bool, _option("no-auth", "Make every caller an admin.", "Access")] = False,
    insecure: Annotated[
        bool, _option("insecure", "Allow no TLS, or --no-auth, beyond loopback.", "Access")
    ] = False,
    token_file: Annotated[
        Path | None, _option("initial-tokens", "A TOML file of tokens to create.", "Access", metavar="FILE")
    ] = None,
    rate_limit: Annotated[
        int, _option("rate-limit", "Calls a second for one token.", "Limits", min=1)
    ] = 5000,
    connections: Annotated[int, _option("connections", "To the database.", "Limits", min=1)] = 10,
    lease: Annotated[str, _option("lease", "How long a silent upload keeps its chunks.", "Limits")] = "10m",
    keep_reads: Annotated[
        str, _option("keep-reads", "How long to remember who read what.", "Limits")
    ] = "90d",
    drain: Annotated[str, _option("drain", "How long to take calls after SIGTERM.", "Limits")] = "0s",
    metrics_listen: Annotated[
        str | None, _option("metrics-listen", "host:port for Prometheus.", "Monitoring")
    ] = None,
    health_listen: Annotated[
        str | None, _option("health-listen", "host:port for gRPC probes, without TLS.", "Monitoring")
    ] = None,
    verbose: Annotated[bool, _option("verbose", "Log every call.", "Monitoring")] = False,
    as_json: Annotated[bool, _option("json", "Print the addresses, and log, as lines of JSON.")] = False,
) -> None:
    """Run a registry that a team can share."""
    from kvgraft_registry.base import logging_setup
    from kvgraft_registry.base.access import OWNER
    from kvgraft_registry.base.settings import Settings
    from kvgraft_registry.handlers import ownership, tokens
    from kvgraft_registry.handlers import token_file as declared
    from kvgraft_registry.handlers.call import Call
    from kvgraft_registry.server.grpc_server import Server
    from kvgraft_registry.stores import Store
    from kvgraft_registry.stores.folder import FolderStore

    (host, port), tls = endpoints.split_host(listen), _tls(tls_cert, tls_key)
    for_metrics, for_health = (
        endpoints.split_host(at) if at else None for at in (metrics_listen, health_listen)
    )
    if not endpoints.is_loopback(host) and not insecure and (no_auth or not tls):
        lacking = "authentication" if no_auth else "TLS (--tls-cert and --tls-key)"
        raise InvalidInput(
            f"{host} is beyond loopback, and there is no {lacking}: to allow that, pass --insecure"
        )
    settings = Settings(
        lease_seconds=_seconds(lease, "--lease"),
        url_seconds=int(_seconds(url_lifetime, "--url-lifetime")),
        connections=connections,
        calls_per_second=rate_limit,
        reads_seconds=units.duration(keep_reads, "--keep-reads").total_seconds(),
        authenticate=not no_auth,
        drain_seconds=_seconds(drain, "--drain", 0),
    )
    chunks: Store
    if store and store.startswith("s3://"):
        from kvgraft_registry.stores.s3 import S3Options, S3Store

        s3 = S3Options(s3_endpoint, s3_public_endpoint, s3_region, s3_sse, s3_kms_key, not no_presign)
        chunks = S3Store(store, s3, settings.url_seconds)
    elif "://" in (store or "") or s3_endpoint or s3_public_endpoint or s3_sse:
        raise InvalidInput("--store is a folder or s3://bucket/prefix, and the --s3 options need the latter")
    else:
        chunks = FolderStore(files.expanded(store).absolute() if store else Home().path / "registry")
    trouble = chunks.probe()
    catalog = _open(database, connections)
    catalog.migrate()
    if adopt_store:
        ownership.claim(catalog, chunks)
    foreign = ownership.update(catalog, chunks)
    revoked = declared.apply(Call(catalog, chunks, settings, OWNER, True), token_file) if token_file else []

    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    server = Server(catalog, chunks, settings)
    address = f"{'grpcs' if tls else 'grpc'}://{host}:{server.start(host, port, tls)}"
    facts = {"address": address, "database": catalog.name, "store": chunks.name}
    if for_metrics:
        facts["metrics"] = f"http://{for_metrics[0]}:{server.serve_metrics(*for_metrics)}/metrics"
    if for_health:
        facts["health"] = f"{for_health[0]}:{server.serve_health(*for_health)}"
    log = logging_setup.to_standard_error(as_json=as_json, verbose=verbose)
    stale = (f"the token of {owner} in {token_file} is revoked: give it a new secret" for owner in revoked)
    for warning in filter(None, (trouble, foreign, *stale)):
        log.warning("%s", warning)
    if not no_auth and not tokens.exist(catalog):
        where = " --database URL" if database else ""
        log.warning("no tokens yet: on this machine, run `kvgraft token create NAME --admin '*'%s`", where)
    output.say(json.dumps(facts) if as_json else f"Serving {catalog.name} and {chunks.name} at {address}")
    stop.wait()
    log.info("stopping")
    server.stop()


def migrate(database: options.Database = None, as_json: options.Json = False) -> None:
    """Bring a catalog's schema up to date. Several can run at once."""
    catalog = _open(database, 1)
    before, after = catalog.migrate(), catalog.revision()
    catalog.close()
    said = "is up to date" if before == after else f"went from {before or 'empty'}"
    facts = {"database": catalog.name, "from": before, "to": after}
    output.report(as_json, facts, f"{catalog.name} {said}: schema {after}")
