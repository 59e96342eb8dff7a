"""The delegations that a registry carries, kept for when it cannot be reached.

All of them are verified here. A registry can withhold one, but cannot make one, and their revocations come
from the log.
"""

import base64
import binascii
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from kvgraft.base import files, limits
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.config.clock import Moment, age_of
from kvgraft.config.home import Home
from kvgraft.errors import KvgraftError, StorageError
from kvgraft.formats import attestation
from kvgraft.formats.attestation import Attestation, Delegation, delegation_id

FRESH_SECONDS = 30

_verify = lru_cache(4 * limits.TRUSTED_KEYS)(attestation.verify_delegation)


def _valid(envelopes: Iterable[bytes], namespace: str) -> Iterator[Attestation[Delegation]]:
    for envelope in envelopes:
        with suppress(KvgraftError):
            if (found := _verify(envelope)).claim.namespace == namespace:
                yield found


class KnownDelegations:
    """The best delegation that this home has seen from each root to each key, by namespace."""

    def __init__(self, catalog: Catalog, home: Home, folder: Path) -> None:
        self._catalog = catalog
        self._home = home
        self._folder = folder
        self._lock = threading.Lock()
        self._known: dict[str, Sequence[Attestation[Delegation]]] = {}
        self._asked_at: dict[str, Moment] = {}

    def listed(self, namespace: str, *, fail_fast: bool = False) -> list[Attestation[Delegation]]:
        """As the registry has them now."""
        envelopes = self._catalog.signers.delegations(namespace, fail_fast=fail_fast)
        return list(_valid(envelopes[: limits.TRUSTED_KEYS], namespace))

    def _path(self, namespace: str) -> Path:
        return self._folder / f"{Digest.of(namespace.encode()).hex[:16]}.delegations"

    def _saved(self, namespace: str) -> list[Attestation[Delegation]]:
        with suppress(StorageError, binascii.Error):  # It is only a copy.
            return list(
                _valid(map(base64.b64decode, (files.read(self._path(namespace)) or b"").split()), namespace)
            )
        return []

    def known(self, namespace: str) -> Sequence[Attestation[Delegation]]:
        if namespace not in self._known:
            self._known[namespace] = self._saved(namespace)
        return self._known[namespace]

    def refresh(self, namespace: str, older_than: float) -> bool:
        """Returns whether there is news. A delegate is never forgotten, since its disputes still count."""
        if age_of(self._asked_at.get(namespace)) < older_than and not self._catalog.is_embedded:
            return False
        self._asked_at[namespace], listed = Moment.now(), []
        with suppress(KvgraftError):  # Those that are known still have their own expiry.
            listed = self.listed(namespace, fail_fast=True)
        revoked, roots = self._home.notices().revoked, self._home.policy().roots_in(namespace)
        with self._lock:
            before, saved = self.known(namespace), self._saved(namespace)
            ranked = sorted(
                (found for found in (*before, *saved, *listed) if found.signer in roots),
                key=lambda found: (delegation_id(found) not in revoked, found.claim.expires),
            )
            self._known[namespace] = best = list(
                {(each.signer, each.claim.key): each for each in ranked}.values()
            )
            if best != saved:
                with suppress(StorageError):
                    files.write(
                        self._path(namespace), b"\n".join(base64.b64encode(each.envelope) for each in best)
                    )
        return best != before
