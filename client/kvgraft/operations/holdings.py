"""What a namespace must hold, by its log."""

from collections import defaultdict
from collections.abc import Iterable

from kvgraft.base.digest import Digest
from kvgraft.formats import log_format
from kvgraft.formats.log_format import Entry


class Holdings:
    def __init__(self, entries: Iterable[Entry], namespace: str) -> None:
        self.namespace = namespace
        self.artifacts: dict[str, set[Digest]] = {}
        """Each with the digests of its attestations."""
        self.tags: dict[str, dict[Digest | None, Digest | None]] = defaultdict(dict)
        """The digest of each tag's attestation, by fingerprint. The tag that was set last comes last.

        Here and below a tag is in its hidden form, since that is all that the log has of a file's.
        """
        self.spellings: dict[str, str] = {}
        """The plain form, where the log has it."""
        self.erasures: dict[tuple[str, str], None] = {}
        """Each tombstone's erasure and artifact, in order."""
        self.signed: dict[Digest | None, tuple[str, str]] = {}
        """The key and the artifact of each attestation."""
        self.too_late: set[Digest] = set()
        """The attestations that were first logged after their key's retirement."""
        self.immutable: set[str] = set()
        self.signers: dict[str, str] = {}
        """Names, by key."""
        self.revoked: set[str] = set()
        self.retired: set[str] = set()
        self.disputes: set[str] = set()
        """Envelopes, in base64."""
        self.delegations: set[str] = set()
        """The same."""
        self.touched: set[str] = set()
        """Every artifact, key and tag that an entry is about. A tag is there with its fingerprint too."""
        self.deleted: set[str] = set()
        self.is_used = self.is_encrypted = False
        self.entries = 0
        self.add(entries)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.is_used |= bool(entry.body and entry.body.namespace == self.namespace)
            if entry.body and entry.body.namespace in (self.namespace, log_format.PUBLIC):
                self._apply(entry.leaf.event, entry.body)
                if entry.erasure and entry.body.artifact:
                    self.erasures[entry.erasure, entry.body.artifact] = None

    def _apply(self, event: str, body: log_format.Body) -> None:
        artifact, key = body.artifact or "", body.key or ""
        if (tag := body.tag and log_format.hidden(body.tag)) != body.tag:
            self.spellings[tag] = body.tag
        self.touched |= {artifact, tag, key, f"{tag} {body.fingerprint}"}
        self.entries += 1
        if body.attestation and body.attestation not in self.signed:
            self.signed[body.attestation] = key, artifact
            self.too_late.update([body.attestation] * (key in self.retired))
        self.is_encrypted |= (event, body.detail) == (log_format.NOTICE, log_format.ENCRYPT)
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
        elif event in ("immutable", "mutable"):
            (self.immutable.add if event == "immutable" else self.immutable.discard)(tag)
        elif event in (log_format.REVOKE, log_format.RETIRE):
            (self.revoked if event == log_format.REVOKE else self.retired).add(key)
        elif body.attestation and artifact in self.artifacts:
            self.artifacts[artifact].add(body.attestation)
