"""What a namespace must hold, by its log."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from kvgraft.base.digest import Digest
from kvgraft.formats import log_format
from kvgraft.formats.log_format import Entry

TagValues: TypeAlias = dict[Digest | None, Digest | None]
"""The digest of the attestation that set a tag, for each of its fingerprints."""


class SignerAndArtifact(NamedTuple):
    """Who signed an attestation, and which artifact it is about."""

    key: str
    artifact: str


class Holdings:
    """The state of one namespace that results from replaying entries of its log.

    A tag is always in its hidden form, since that is all that the log has of a file's tag.
    """

    def __init__(self, entries: Iterable[Entry], namespace: str) -> None:
        self.namespace = namespace
        self.artifacts: dict[str, set[Digest]] = {}
        """The digests of each artifact's attestations."""
        self.tags: dict[str, TagValues] = defaultdict(dict)
        """The values of each tag. The tag that was set last comes last."""
        self.spellings: dict[str, str] = {}
        """The plain form of each tag, where the log has it."""
        self.immutable: set[str] = set()
        """The tags that cannot be moved."""
        self.erasures: dict[tuple[str, str], None] = {}
        """The erasure and the artifact of each tombstone that was ever left, in order."""
        self.signed: dict[Digest | None, SignerAndArtifact] = {}
        """Every attestation that was ever logged, by its digest."""
        self.too_late: set[Digest] = set()
        """The attestations that were first logged after their key's retirement."""
        self.signers: dict[str, str] = {}
        """The name of each registered key."""
        self.revoked: set[str] = set()
        self.retired: set[str] = set()
        self.disputes: set[str] = set()
        """The envelope of each dispute, in base64."""
        self.delegations: set[str] = set()
        """The envelope of each delegation, in base64."""
        self.touched: set[str] = set()
        """Every artifact, key and tag that an entry is about. A tag is there with its fingerprint too."""
        self.deleted: set[str] = set()
        """Every artifact that was ever deleted."""
        self.is_used = False
        """Whether the namespace has an entry of its own, beside those that every namespace sees."""
        self.is_encrypted = False
        self.entries = 0
        """How many entries have been applied."""
        self.add(entries)

    def artifact_of(self, attestation: Digest | None) -> str:
        """Return the digest of the artifact that a logged attestation, such as a tag's value, is about."""
        return self.signed[attestation].artifact

    def add(self, entries: Iterable[Entry]) -> None:
        """Apply further entries, but for those of other namespaces."""
        for entry in entries:
            body = entry.body
            if not body or body.namespace not in (self.namespace, log_format.PUBLIC):
                continue
            if body.namespace == self.namespace:
                self.is_used = True
            self._apply(entry.leaf.event, body)
            if entry.erasure and body.artifact:
                self.erasures[entry.erasure, body.artifact] = None

    def _apply(self, event: str, body: log_format.Body) -> None:
        artifact = body.artifact or ""
        key = body.key or ""
        tag = body.tag and log_format.hidden(body.tag)
        if tag != body.tag:
            self.spellings[tag] = body.tag
        self.touched |= {artifact, tag, key, f"{tag} {body.fingerprint}"}
        self.entries += 1

        if body.attestation and body.attestation not in self.signed:
            self.signed[body.attestation] = SignerAndArtifact(key, artifact)
            if key in self.retired:
                self.too_late.add(body.attestation)
        if event == log_format.OTHER_NOTICE and body.detail == log_format.ENCRYPT:
            self.is_encrypted = True
        if event == log_format.DISPUTE:
            self.disputes.add(body.envelope)
        if event == log_format.DELEGATE:
            self.delegations.add(body.envelope)

        if event == "publish":
            self.artifacts[artifact] = set()
        elif event == "delete":
            self.artifacts.pop(artifact, None)
            self.deleted.add(artifact)
        elif event == "signer-add":
            self.signers[key] = body.detail
        elif event == "signer-remove":
            self.signers.pop(key, None)
        elif event == "tag":
            self.tags[tag] = self.tags.pop(tag, {}) | {body.fingerprint: body.attestation}
        elif event == "untag":
            self.tags[tag].pop(body.fingerprint, None)
        elif event == "immutable":
            self.immutable.add(tag)
        elif event == "mutable":
            self.immutable.discard(tag)
        elif event == log_format.REVOKE:
            self.revoked.add(key)
        elif event == log_format.RETIRE:
            self.retired.add(key)
        elif body.attestation and artifact in self.artifacts:
            self.artifacts[artifact].add(body.attestation)
