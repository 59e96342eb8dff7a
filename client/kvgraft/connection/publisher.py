"""Committing artifacts, and signing the tags that name them."""

from collections.abc import Callable
from typing import TypeVar

from kvgraft.base import backoff
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.catalog.uploads import Committed
from kvgraft.config.home import Home
from kvgraft.connection import plain_data
from kvgraft.connection.tags import Tags
from kvgraft.errors import Conflict
from kvgraft.formats import attestation, codec
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.reference import Reference
from kvgraft.transfer.upload import Upload

R = TypeVar("R")

_TAG_ATTEMPTS = 20


class _CounterTaken(Exception):
    """Another writer has moved the tag since its next value was signed."""


class Publisher:
    """Stores artifacts in one registry, and signs their tags with one home's key."""

    def __init__(self, catalog: Catalog, tags: Tags, home: Home) -> None:
        self._catalog = catalog
        self._tags = tags
        self._home = home

    def upload(self, namespace: str, signer: str = "") -> Upload:
        """Make an upload, for a `with` block. Entering it raises if `signer` may not sign there."""
        return Upload(self._catalog, namespace, signer)

    def require_may_deposit(self, namespace: str, signer: str) -> None:
        """Raise unless this token may write in a namespace, and a key may sign there. It stores nothing."""
        with self.upload(namespace, signer):
            pass

    def commit(self, upload: Upload, artifact: Artifact, tag: Reference | None) -> Committed:
        """Make an uploaded artifact visible, and point a tag at it in the same transaction."""
        if tag is None:
            return upload.commit(artifact)
        return self._with_next_value(tag, artifact, lambda envelope: upload.commit(artifact, envelope))

    def set_tag(self, tag: Reference, artifact: Artifact) -> None:
        """Point a tag at an artifact that is stored."""
        self._with_next_value(tag, artifact, lambda envelope: self._catalog.tags.set(tag.namespace, envelope))

    def store_data(
        self, tag: Reference, media_type: str, content: bytes, *, after: int | None = None
    ) -> Digest:
        """Sign and store plain content. With `after`, it is a `Conflict` if the tag has moved past that."""
        key = self._home.signing_key()
        manifest = plain_data.manifest_of(media_type, content)
        artifact = Artifact(manifest, [attestation.sign(key, Digest.of(manifest), Deposit()).envelope])
        with self.upload(tag.namespace, key.id) as upload:
            upload.send_content([codec.as_bytes(content)], 1)
            if after is None:
                self.commit(upload, artifact, tag)
            else:
                value = self._tags.sign(tag, artifact, after)
                upload.commit(artifact, value.envelope)
                self._tags.advance(value, {})
        return artifact.digest

    def _with_next_value(self, tag: Reference, artifact: Artifact, send: Callable[[bytes], R]) -> R:
        """Sign a tag's next value and send it, again if another writer took that counter first."""

        def attempt() -> R:
            value = self._tags.sign(tag, artifact)
            try:
                reply = send(value.envelope)
            except Conflict:
                if self._tags.counter(tag) >= value.claim.counter:
                    raise _CounterTaken from None
                raise
            self._tags.advance(value, {})
            return reply

        try:
            return backoff.retrying(_CounterTaken, attempts=_TAG_ATTEMPTS)(attempt)
        except _CounterTaken:
            raise Conflict(f"other writers keep moving the tag {tag}: try again") from None
