"""Turns of random bytes, for tests that need no model."""

import random

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.catalog.conversations import NewTurn
from kvgraft.formats import attestation, codec, schedule, turn
from kvgraft.formats.attestation import TurnClaim
from kvgraft.formats.manifest import StoredStep
from kvgraft.formats.turn import Bundle, StoredTurn, TurnManifest
from kvgraft.transfer.packs import TurnUpload

FINGERPRINT = Digest.of(b"a model")


class MadeTurns:
    """Stores and finds turns as a worker would. Each has one step of `size` random bytes."""

    def __init__(self, registry, size=64):
        self.catalog = registry.connection.catalog
        self.namespace = registry.namespace
        self.key = registry.connection.home.signing_key()
        self.size = size
        self._random = random.Random(0)
        self.refresh()

    def refresh(self):
        self.terms = self.catalog.conversations.terms(self.namespace, self.key.id)

    def upload(self):
        return TurnUpload(self.catalog, self.namespace, self.terms.era)

    def make(self, upload, name, parent=None, served=None, **changes):
        after = parent.manifest.steps[-1].key if parent else FINGERPRINT
        tokens = [self._random.randrange(1 << 20) for _ in range(4)]
        [step] = schedule.plan(after, [tokens], 4)
        state = codec.as_bytes(self._random.randbytes(self.size))
        packs = upload.add_bundle([codec.as_bytes(schedule.pack_tokens(tokens)), state], 1)
        fields = dict(
            format=turn.FORMAT,
            kind="turn",
            caller=turn.keyed(self.terms.secret, Digest.of(name.encode())),
            fingerprint=FINGERPRINT,
            base=None,
            parent=parent and parent.digest,
            after=after,
            start=parent.manifest.start + 4 if parent else 0,
            steps=(StoredStep(step.key, 4, (tuple(map(codec.name, codec.split([state]))),)),),
            bundles=(Bundle(((0, 0),), packs),),
            releases=(),
        )
        data = canonical.encode(TurnManifest(**fields | changes))
        signed = StoredTurn(
            data, attestation.sign(self.key, Digest.of(data), TurnClaim(model="made", served=served)).envelope
        )
        return NewTurn(signed, () if parent else [turn.keyed(self.terms.secret, turn.name_digest(name))])

    def store(self, name, parent=None, **changes):
        upload = self.upload()
        new = self.make(upload, name, parent, **changes)
        assert upload.commit([new]) == []
        return new.turn

    def chain(self, name, length):
        """Store a conversation in one batch."""
        upload = self.upload()
        made = []
        for _ in range(length):
            made.append(self.make(upload, name, made[-1].turn if made else None))
        assert upload.commit(made) == []
        return [new.turn for new in made]

    def find(self, turns, held=None):
        """Look up the steps of some turns."""
        names = [turn.index_name(each.manifest.caller, each.manifest.steps[0].key) for each in turns]
        return self.catalog.conversations.find(
            self.namespace, names, [self.key.id], held.digest if held else ""
        )

    def found(self, turns, held=None):
        return [Digest.of(sent.manifest) for sent in self.find(turns, held).turns]
