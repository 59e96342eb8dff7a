"""Encrypting a namespace, and destroying its key."""

import math
import time
import warnings
from dataclasses import dataclass
from itertools import accumulate

from kvgraft.catalog import Catalog
from kvgraft.catalog.encryption import Conversion, Encryption
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput, KvgraftWarning
from kvgraft.transfer.source import Progress

_PAUSE_SECONDS = 0.5
_SILENT_PAUSES = 3  # An upload whose client is alive moves to the new key by itself.


@dataclass(frozen=True, slots=True)
class Destroyed:
    """What is lost with a namespace's key."""

    namespace: str
    artifacts: int
    stored_bytes: int
    tags: tuple[str, ...]


def _warn_of_open_uploads(namespace: str, conversion: Conversion) -> None:
    count = conversion.open_uploads
    lapse = math.ceil(conversion.lapse_seconds)
    uploads = "1 upload" if count == 1 else f"{count:,} uploads"
    warnings.warn(
        f"waiting for {uploads} to {namespace} that began before its new key. An upload whose client was "
        f"killed lapses in at most {lapse} s. It is safe to interrupt this and run "
        "`kvgraft namespace encrypt` later.",
        KvgraftWarning,
        stacklevel=1,
    )


def _convert(catalog: Catalog, namespace: str, progress: Progress | None) -> Encryption:
    """Drive a namespace's conversion to its end."""
    status = catalog.encryption.status(namespace)
    total = status.chunks_left
    pauses = 0
    while status.converting:
        before = status
        conversion = catalog.encryption.convert_some(namespace)
        status = conversion.status
        if progress:
            progress(max(total - status.chunks_left, 0), total)
        if status != before:
            continue
        if conversion.open_uploads:
            pauses += 1
            if pauses == _SILENT_PAUSES:
                _warn_of_open_uploads(namespace, conversion)
        time.sleep(_PAUSE_SECONDS)
    return status


def encrypt(
    connection: Connection, namespace: str, rotate: bool, wait: bool, progress: Progress | None
) -> Encryption:
    """Give a namespace a key, or with `rotate` a new one. With `wait`, convert what it holds too."""
    catalog = connection.catalog
    if catalog.is_embedded and not wait:
        raise InvalidInput(
            "an embedded registry converts nothing in the background, so it must be waited for"
        )
    catalog.encryption.begin(namespace, rotate=rotate)
    connection.verifier.hear_of_erasures(namespace)
    return _convert(catalog, namespace, progress) if wait else catalog.encryption.status(namespace)


def destroy(connection: Connection, namespace: str, dry_run: bool, progress: Progress | None) -> Destroyed:
    """Remove all that an encrypted namespace holds, and drop its key."""
    catalog = connection.catalog
    if not catalog.encryption.status(namespace).enabled:
        raise InvalidInput(f"the namespace {namespace} is not encrypted, so it has no key to destroy")
    rows = list(catalog.artifacts.listing(namespace))
    stored_bytes = catalog.usage.get(namespace).stored_bytes
    if not dry_run:
        for done in accumulate(catalog.encryption.destroy(namespace)):
            if progress:
                progress(done, max(done, len(rows)))
        connection.verifier.hear_of_erasures(namespace)
        if catalog.is_embedded:
            _convert(catalog, namespace, None)
    tags = sorted({tag for row in rows for tag in row.tags})
    return Destroyed(namespace, len(rows), stored_bytes, tuple(tags))
