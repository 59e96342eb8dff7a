"""Checking a machine's set-up, and saying how to mend what is wrong."""

import os
import secrets
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeAlias
from urllib.parse import urlsplit

from kvgraft.base import addresses, files, limits, moves, units
from kvgraft.catalog.artifacts import ArtifactSummary
from kvgraft.catalog.tokens import Token, rights_in
from kvgraft.catalog.uploads import UploadSession
from kvgraft.config import endpoints
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft.connection.log_follower import IF_PIN_LOST
from kvgraft.errors import (
    Denied,
    IntegrityError,
    KvgraftError,
    KvgraftWarning,
    StorageError,
    TrustError,
    Unreachable,
)
from kvgraft.formats import codec
from kvgraft.formats.manifest import Chunk
from kvgraft.operations.access.signers import Signers
from kvgraft.rpc.calls import Right
from kvgraft.rpc.opening import open_for
from kvgraft.transfer import bucket
from kvgraft.transfer.cache import size_limit
from kvgraft.transfer.upload import as_asked

_Path: TypeAlias = str | os.PathLike[str]

_LEAST_FREE = 100 * limits.MIB
_SOON_SECONDS = 7 * 86_400
_SAMPLE = 20
_ORDER = ("disk", "key", "registry", "token", "bucket", "log", "trust", "kernel")


@dataclass(frozen=True, slots=True)
class Check:
    """One line of a diagnosis."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str = ""
    exit_code: int = 0
    """The exit code of its error, if it failed."""


def _failed(name: str, error: KvgraftError, remedy: str) -> Check:
    return Check(name, "failed", str(error), remedy, error.exit_code)


def _tried(name: str, check: Callable[[], Check], remedy: str) -> Check:
    try:
        return check()
    except KvgraftError as error:
        return _failed(name, error, remedy)


def _disk(home: Home) -> Check:
    limit = size_limit(home)
    with files.as_storage_error(f"write in {home.path}"), tempfile.TemporaryFile(dir=home.path) as probe:
        probe.write(bytes(4096))
        probe.flush()
        free = shutil.disk_usage(home.path).free
    if free < _LEAST_FREE:
        raise StorageError(f"{home.path} is on a disk with only {units.spell_size(free)} free")
    counted = files.read(home.path / "cache/v1/size") or b""
    held = int(counted) if counted.isdigit() else 0
    detail = (
        f"{home.path} has {units.spell_size(free)} free, and its cache may take {units.spell_size(limit)}"
    )
    if limit - held > free:
        return Check("disk", "warning", detail, "Free some space, or lower KVGRAFT_CACHE_SIZE.")
    return Check("disk", "ok", detail)


def _key(home: Home) -> Check:
    key = home.signing_key().id
    if os.name == "posix" and home.key_path.stat().st_mode & stat.S_IROTH:
        return Check("key", "warning", f"anyone here can read {home.key_path}", "Run chmod 600 on it.")
    return Check("key", "ok", f"this machine signs as {home.policy().describe(key)}")


def _kernel() -> Check:
    if moves.mover.compiled:
        return Check("kernel", "ok", str(moves.mover))
    remedy = "For faster transfers, install a C compiler and Python's headers, and install kvgraft again."
    return Check("kernel", "warning", str(moves.mover), remedy)


def _token(connection: Connection, token: Token) -> Check:
    address = connection.catalog.address
    namespace = connection.namespace
    held = rights_in(token, namespace)
    if not held:
        error = Denied(f"the token of {token.owner} has no right in the namespace {namespace}")
        return _failed("token", error, f"Set KVGRAFT_NAMESPACE to one of {', '.join(sorted(token.grants))}.")
    if not token.id:
        return Check("token", "ok", "this registry needs none")
    right = next(right.word for right in reversed(Right) if right.word in held)
    detail = f"{token.owner} has the {right} right in {namespace}"
    is_from_an_issuer = ":" in token.id  # Such a token is renewed by itself.
    ends_soon = token.expires_at is not None and token.expires_at.timestamp() < time.time() + _SOON_SECONDS
    if ends_soon and not is_from_an_issuer:
        remedy = "Have an admin run `kvgraft token create`, and log in again."
        return Check("token", "warning", f"{detail}, for less than a week more", remedy)
    hosts = address.removeprefix("grpc://").split(",") if address.startswith("grpc://") else []
    if not all(addresses.is_loopback(addresses.split_host(host)[0]) for host in hosts):
        return Check("token", "warning", f"{detail}, and is sent without TLS", "Serve with TLS, on grpcs://.")
    return Check("token", "ok", detail)


def _sample(connection: Connection) -> list[ArtifactSummary]:
    rows = connection.catalog.artifacts.listing(connection.namespace, page_size=_SAMPLE)
    return list(islice(rows, _SAMPLE))


def _read_one(connection: Connection, chunk: Chunk) -> tuple[str, bool]:
    """Read a chunk. Returns the URL that the registry gives for it, and whether that works from here."""
    connection.resolver.source(connection.namespace).check(chunk)
    url = connection.catalog.chunks.locate(connection.namespace, [chunk.digest]).urls.get(chunk.digest, "")
    return url, bucket.is_usable(url) and bucket.get(url, codec.HEADER_BYTES) is not None


def _write_one(connection: Connection) -> tuple[str, bool]:
    """Write a few random bytes. Returns the URL for them, and whether that works from here.

    They are never confirmed, so the next collection removes them.
    """
    uploads = connection.catalog.uploads
    session = UploadSession(connection.namespace)
    content = [codec.as_bytes(secrets.token_bytes(16))]
    chunk = codec.name(content)
    stored = as_asked(uploads.offer(session, [chunk]), chunk, codec.as_bytes(codec.encode(content, 1)))
    upload = uploads.offer_stored(session, chunk, stored)
    if upload is None:
        raise IntegrityError("the registry claims to have a chunk that was just made up")
    reached = bucket.is_usable(upload.url) and bucket.put(upload.url, upload.headers, stored)
    if not reached:
        uploads.write(session, upload.ticket, stored)
    uploads.end(session)
    return upload.url, reached


def _bucket(connection: Connection) -> Check:
    path = _path_to_bucket(connection)
    if not connection.catalog.usage.store_keeps_deleted(connection.namespace):
        return path
    remedy = f"{path.remedy} Add a lifecycle rule that expires old versions, and restart the registry."
    detail = f"{path.detail}; it keeps old versions, so `gc` frees nothing and removed prompts stay in it"
    return Check("bucket", "warning", detail, remedy.strip())


def _path_to_bucket(connection: Connection) -> Check:
    sound = next((row for row in _sample(connection) if not row.damaged_chunks), None)
    if sound:
        url, reached = _read_one(
            connection, connection.catalog.artifacts.get(connection.namespace, sound.digest).chunks[0]
        )
    else:
        try:
            url, reached = _write_one(connection)
        except Denied as denied:
            return Check("bucket", "skipped", f"there is nothing to read yet, and {denied}")
    if connection.catalog.is_embedded or not url:
        return Check("bucket", "ok", "the registry's store works, and it carries the bytes itself")
    host = urlsplit(url).netloc
    if reached:
        return Check("bucket", "ok", f"bytes go straight to and from {host}")
    remedy = (
        "Let this machine reach it, set AWS_CA_BUNDLE if its authority is private, check HTTPS_PROXY and "
        "NO_PROXY, or have the operator set --s3-public-endpoint."
    )
    return Check("bucket", "warning", f"{host} fails from here, so the registry carries the bytes", remedy)


def _log(connection: Connection) -> Check:
    known = connection.verifier.log.known()
    try:
        with warnings.catch_warnings(action="ignore", category=KvgraftWarning):
            key, head = connection.verifier.log.sync(connection.namespace)
    except KvgraftError as error:
        if known.pin_lost:
            return _failed("log", error, f"{IF_PIN_LOST[0].upper()}{IF_PIN_LOST[1:]}.")
        return _failed("log", error, "Ask the operator whether it was restored or replaced.")
    if known.damage:
        detail = f"{known.damage}, so the log's {head.size:,} entries were read again"
        return Check("log", "warning", detail, "Check this machine's disk, and who can write its home.")
    return Check(
        "log", "ok", f"its {head.size:,} entries agree with all seen before, under the key {key.short}"
    )


def _trust(connection: Connection) -> Check:
    home = connection.home
    namespace = connection.namespace
    connection.verifier.refresh_delegations(namespace)
    trust = connection.verifier.trust(namespace, offline=True)
    own = home.signing_key().id
    if (status := home.notices().status(own)) != "active":
        error = TrustError(f"this machine's key is {status}")
        return _failed(
            "trust", error, "Run `kvgraft key generate --rotate`, and have the new key registered."
        )
    listed = Signers(connection).list()
    sample = _sample(connection)
    refusals = []
    for row in sample:
        try:
            trust.check(connection.catalog.artifacts.get(namespace, row.digest))
        except TrustError as error:
            refusals.append(error)
    detail = f"keys that may deposit in {namespace}: {len(trust.depositors)}; replays needed: {trust.replays}"
    remedy = ""
    if new := [signer.name for signer in listed.new if signer.key not in trust.depositors]:
        detail = f"these signers of {namespace} are not trusted here: {', '.join(new):.200}"
        remedy = "Run `kvgraft key sync`."
    elif refusals:
        detail = f"{len(refusals)} of the first {len(sample)} artifacts in {namespace} would not be grafted"
        remedy = f"{refusals[0]}."
    if listed.approval:
        remedy += f" To let this machine deposit, an admin runs `{listed.approval}`."
    return Check("trust", "warning" if new or refusals else "ok", detail, remedy.strip())


def _with_registry(connection: Connection) -> Iterator[Check]:
    answers = Check("registry", "ok", f"{connection.catalog.address} answers")
    try:
        token = connection.catalog.tokens.current(fail_fast=True)
    except Denied as error:
        yield answers
        yield _failed("token", error, "Get one from an admin, and run `kvgraft login URL --token-stdin`.")
        return
    except Unreachable:
        if damage := connection.verifier.log.known().damage:
            remedy = "Reach the registry once. Until then, only this machine's own deposits are grafted."
            yield _failed("log", TrustError(f"{damage}, so revocations may be lost"), remedy)
        raise
    yield answers
    rights = _token(connection, token)
    yield rights
    if rights.status != "failed":
        yield _tried("bucket", lambda: _bucket(connection), "Have the operator read the registry's log.")
        yield _tried("log", lambda: _log(connection), "Upgrade kvgraft, or remove that file.")
        yield _tried("trust", lambda: _trust(connection), f"Mend {connection.home.policy_path}.")


def _checks(folder: _Path | None, choose: Callable[[Home], endpoints.Endpoint]) -> Iterator[Check]:
    yield _tried(
        "disk",
        lambda: _disk(Home(folder)),
        "Free some space, or set KVGRAFT_HOME to a folder that you can write.",
    )
    yield _kernel()
    with suppress(StorageError):
        home = Home(folder)
        yield _tried("key", lambda: _key(home), "Mend or restore that file.")
        try:
            endpoint = choose(home)
            with closing(open_for(home, endpoint)) as service:
                yield from _with_registry(Connection(service, home, endpoint.namespace))
        except Unreachable as error:
            remedy = "Check that it runs, and its address in KVGRAFT_REGISTRY or `kvgraft login`."
            yield _failed("registry", error, remedy)
        except KvgraftError as error:
            yield _failed("registry", error, "Check the KVGRAFT_ variables, or run `kvgraft login` again.")


def doctor(
    address: _Path | None = None,
    *,
    token: str | None = None,
    namespace: str | None = None,
    ca_cert: _Path | None = None,
    home: _Path | None = None,
) -> list[Check]:
    """Check the disk, key, registry, token, bucket, log, trust and kernel, even where `connect` fails."""
    checks = _checks(home, lambda own: endpoints.choose(own, address, token, namespace, ca_cert))
    done = {check.name: check for check in checks}
    return [done.get(name) or Check(name, "skipped", "an earlier check failed") for name in _ORDER]
