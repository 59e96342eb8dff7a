"""Receipts: what an evaluation asked and got, signed, so that it can be scored again without a model."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from kvgraft.base import canonical, files, text
from kvgraft.base.canonical import Record
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import attestation
from kvgraft.formats.attestation import Evaluation
from kvgraft.formats.keys import SigningKey
from kvgraft_worker.library import answer_receipts
from kvgraft_worker.library.matching import answers
from kvgraft_worker.library.results import Mode

FORMAT = 3

Arm: TypeAlias = Literal["plain", "text", "graft", "direct"]
ARMS: tuple[Arm, ...] = get_args(Arm)


class EvaluationReceipt(Record, frozen=True, omit_defaults=True):
    """One question as one arm answered it, with the hashes and the costs of that answer."""

    arm: Arm
    line: int
    question: str
    expected: str
    output: str
    mode: Mode
    entry: str | None
    correct: bool
    input_sha256: str
    prompt_sha256: str
    artifact: str | None
    logits_sha256: str
    output_sha256: str
    tokens_grafted: int
    tokens_computed: int
    decode_tokens: int
    microseconds: int
    cpu_microseconds: int
    microjoules: int | None
    proof: str = ""
    """The answer's own receipt, as JSON text."""
    verified: bool | None = None
    """None before format 3."""
    date: str | None = None
    """The date that the chat template told the model, if it states one."""

    @property
    def is_verified(self) -> bool:
        """Whether the answer counts as verified.

        Before format 3, nothing showed that there was evidence for a transfer's values.
        """
        if self.verified is not None:
            return self.verified
        return self.mode == "recurrence" or (self.mode == "adapted" and "entry" in json.loads(self.proof))


class EvaluationRun(Record, frozen=True):
    """One evaluation: what it ran on, and all of its receipts."""

    library: str
    model: str
    fingerprint: Digest
    energy_sources: tuple[str, ...]
    receipts: tuple[EvaluationReceipt, ...]


class _Signed(Record, frozen=True):
    """A file of receipts: a run, and an attestation of its digest."""

    format: int
    run: EvaluationRun
    attestation: str


@dataclass(frozen=True, slots=True)
class Score:
    """One arm's totals."""

    questions: int
    correct: int
    verified: int
    verified_wrong: int
    tokens_grafted: int
    tokens_computed: int
    decode_tokens: int
    seconds: float
    cpu_seconds: float
    joules: float | None
    matched: int = 0
    matched_wrong: int = 0
    adapted: int = 0
    adapted_wrong: int = 0


@dataclass(frozen=True, slots=True)
class Scores:
    """An evaluation's totals for each arm: the plain model, prompt text, a graft, and `ask`."""

    plain: Score
    text: Score
    graft: Score
    identical: int
    """The questions on which text and graft gave the same logits and the same output."""
    energy_sources: tuple[str, ...]
    signer: str
    """The key that signed the receipts."""
    direct: Score | None = None
    """As `ask` answers: an entry costs no token, and may be matched by meaning. It may be unknown."""
    unchecked: tuple[str, ...] = ()
    """What these receipts do not record, and so cannot show."""


def sha256(value: str) -> str:
    return Digest.of(value.encode()).hex


def is_correct(output: str, expected: str, mode: Mode) -> bool:
    return answers.is_right(output, expected, free=mode in ("page", "unverified"))


def _score(receipts: Sequence[EvaluationReceipt]) -> Score:
    matched = [r for r in receipts if r.mode == "matched"]
    adapted = [r for r in receipts if r.mode == "adapted"]
    verified = [r for r in receipts if r.is_verified]
    energies = [r.microjoules for r in receipts if r.microjoules is not None]
    return Score(
        questions=len(receipts),
        correct=sum(1 for r in receipts if r.correct),
        verified=len(verified),
        verified_wrong=sum(1 for r in verified if not r.correct),
        tokens_grafted=sum(r.tokens_grafted for r in receipts),
        tokens_computed=sum(r.tokens_computed for r in receipts),
        decode_tokens=sum(r.decode_tokens for r in receipts),
        seconds=sum(r.microseconds for r in receipts) / 1e6,
        cpu_seconds=sum(r.cpu_microseconds for r in receipts) / 1e6,
        joules=sum(energies) / 1e6 if energies else None,
        matched=len(matched),
        matched_wrong=sum(1 for r in matched if not r.correct),
        adapted=len(adapted),
        adapted_wrong=sum(1 for r in adapted if not r.correct),
    )


def _unchecked(run: EvaluationRun) -> tuple[str, ...]:
    older = [r for r in run.receipts if r.verified is None]
    unchecked = []
    if any(r.proof for r in older):
        unchecked.append("each answer's own signature")
    if any(r.mode == "transfer" for r in older):
        unchecked.append("the evidence for transfers, which are not counted as verified")
    return tuple(unchecked)


def score(run: EvaluationRun, signer: str) -> Scores:
    plain, as_text, graft, direct = ([r for r in run.receipts if r.arm == arm] for arm in ARMS)
    pairs = zip(as_text, graft, strict=False)
    same = sum(1 for a, b in pairs if a.logits_sha256 == b.logits_sha256 and a.output == b.output)
    return Scores(
        _score(plain),
        _score(as_text),
        _score(graft),
        same,
        run.energy_sources,
        signer,
        _score(direct) if direct else None,
        _unchecked(run),
    )


def write(path: str | os.PathLike[str], run: EvaluationRun, key: SigningKey) -> None:
    envelope = attestation.sign(key, Digest.of(canonical.encode(run)), Evaluation()).envelope
    with files.replacing(Path(path)) as file:
        file.write(canonical.encode(_Signed(FORMAT, run, envelope.decode())) + b"\n")


def _check_proof(receipt: EvaluationReceipt, where: str) -> None:
    try:
        proof = canonical.decode(receipt.proof.encode(), dict, "its proof")
        answer_receipts.check_signatures(proof)
    except (InvalidInput, IntegrityError) as error:
        raise IntegrityError(f"in {where}, {error}") from None
    if (proof["mode"], proof["question"], proof["answer"]) != (
        receipt.mode,
        receipt.question,
        receipt.output,
    ):
        raise IntegrityError(f"{where} was edited: its proof is that of another answer")


def check(path: str | os.PathLike[str], home: Home) -> tuple[Scores, bool]:
    """Check a file of receipts. Returns its scores, and whether this machine trusts its signer."""
    content = text.decode(text.read_file(Path(path)), str(path), compose=False)
    signed = canonical.decode_versioned(content.encode(), _Signed, str(path), FORMAT)
    for r in signed.run.receipts:
        where = f"the {r.arm} receipt for line {r.line}"
        if (sha256(r.question), sha256(r.output)) != (r.input_sha256, r.output_sha256):
            raise IntegrityError(f"{where} was edited: its question or output does not have its hash")
        if r.correct != is_correct(r.output, r.expected, r.mode):
            raise IntegrityError(f"{where} is marked {'right' if r.correct else 'wrong'}, and is not")
        if r.proof or r.mode in ("matched", "adapted"):
            _check_proof(r, where)
    try:
        found = attestation.verify(signed.attestation.encode())
    except InvalidInput as error:
        raise IntegrityError(f"the signature in {path} is damaged: {error}") from None
    if not isinstance(found.claim, Evaluation) or found.subject != Digest.of(canonical.encode(signed.run)):
        raise IntegrityError(f"{path} was edited after key {found.signer.short} signed it")
    return score(signed.run, found.signer), answer_receipts.is_trusted(found.signer, home)
