"""Proofs, checkpoints and envelopes, against other people's vectors and code."""

import base64
import hashlib
import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from securesystemslib import dsse, signer

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats import attestation, checkpoint, merkle
from kvgraft.formats.keys import SigningKey
from tests.support.servers import unavailable

VECTORS = Path(__file__).parents[4] / "shared" / "vectors"


def vectors(name):
    """The test data of github.com/transparency-dev/merkle, a case a line, kept beside the checkout."""
    path = VECTORS / f"merkle-{name}.jsonl"
    if not path.exists():
        unavailable(f"the public proof vectors are not at {path}")
    for case in map(json.loads, path.read_text().splitlines()):
        hashes = {k: base64.b64decode(case[k] or "") for k in case if k.startswith(("root", "leafHash"))}
        yield case | hashes | {"proof": [base64.b64decode(node or "") for node in case["proof"] or ()]}


def test_the_public_inclusion_vectors():
    cases = list(vectors("inclusion"))
    wrong = [
        c["name"]
        for c in cases
        if merkle.includes(c["root"], c["treeSize"], c["leafIdx"], c["leafHash"], c["proof"]) == c["wantErr"]
    ]
    assert (len(cases), wrong) == (98, [])


def test_the_public_consistency_vectors():
    cases = list(vectors("consistency"))
    wrong = [
        c["name"]
        for c in cases
        if merkle.extends(c["root1"], c["size1"], c["root2"], c["size2"], c["proof"]) == c["wantErr"]
    ]
    assert (len(cases), wrong) == (98, [])


def tree_hash(leaves):
    """RFC 6962's definition, with none of our code."""
    if len(leaves) == 1:
        return hashlib.sha256(b"\0" + leaves[0]).digest()
    half = max(2**n for n in range(10) if 2**n < len(leaves))
    return hashlib.sha256(b"\1" + tree_hash(leaves[:half]) + tree_hash(leaves[half:])).digest()


def test_proofs_from_stored_subtrees_hold_for_every_small_tree():
    leaves, edge, nodes = [b"%d" % n for n in range(40)], [], {}

    def proof(spans):
        return [merkle.fold([nodes[subtree] for subtree in merkle.subtrees(span)]) for span in spans]

    for size, leaf in enumerate(leaves, 1):
        nodes |= {
            (level, size - 1 >> level): node for level, node in enumerate(merkle.append(edge, size - 1, leaf))
        }
        root = tree_hash(leaves[:size])
        assert merkle.fold(edge) == root
        for n in range(size):
            assert merkle.includes(
                root, size, n, merkle.leaf_hash(leaves[n]), proof(merkle.inclusion_spans(n, size))
            )
            assert merkle.extends(
                tree_hash(leaves[: n + 1]), n + 1, root, size, proof(merkle.consistency_spans(n + 1, size))
            )


def test_a_proof_reads_few_nodes_of_a_huge_tree():
    size = 2**40 - 1
    for spans in (merkle.inclusion_spans(12345, size), merkle.consistency_spans(12345, size)):
        assert sum(len(merkle.subtrees(span)) for span in spans) <= 81


def test_a_checkpoint_is_a_signed_note():
    key, root = SigningKey(), bytes(range(32))
    note = checkpoint.sign(key, "example.com/log", 7, root)
    body, line = note.split("\n\n")
    assert body.split("\n") == ["example.com/log", "7", base64.b64encode(root).decode()]
    dash, name, signature = line.removesuffix("\n").split(" ")
    _, hint, public = checkpoint.verifier_key(name, key.id).split("+", 2)
    public, signature = base64.b64decode(public), base64.b64decode(signature)
    assert (dash, signature[:4].hex()) == ("\N{EM DASH}", hint)
    assert hint == hashlib.sha256(b"example.com/log\n" + public).hexdigest()[:8]
    Ed25519PublicKey.from_public_bytes(public[1:]).verify(signature[4:], body.encode() + b"\n")
    assert checkpoint.verify(note + "\N{EM DASH} witness AAAAAAAA\n", key.id).size == 7
    for forged, by in ((note.replace("\n7\n", "\n8\n"), key.id), (note, SigningKey().id), ("", key.id)):
        with pytest.raises(kvgraft.IntegrityError):
            checkpoint.verify(forged, by)


def test_securesystemslib_and_we_verify_each_others_envelopes():
    key, subject = SigningKey(), Digest.of(b"manifest")
    private = serialization.load_pem_private_key(key.pem(), None)
    public = signer.SSlibKey.from_crypto(private.public_key(), keyid=str(key.id))
    ours = dsse.Envelope.from_dict(json.loads(attestation.sign(key, subject, attestation.Replay()).envelope))
    assert list(ours.verify([public], 1)) == [key.id]

    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "any", "digest": {"sha256": subject.hex}}],
        "predicateType": "urn:kvgraft:attestation:deposit:v1",
        "predicate": {"time": "2026-01-01T00:00:00Z", "model": "theirs", "later": 1},
    }
    theirs = dsse.Envelope(json.dumps(statement, indent=1).encode(), "application/vnd.in-toto+json", {})
    theirs.sign(signer.CryptoSigner(private, public))
    found = attestation.verify(json.dumps(theirs.to_dict()).encode())
    assert (found.signer, found.subject, found.claim.model) == (key.id, subject, "theirs")
