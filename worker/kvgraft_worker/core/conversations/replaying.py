"""Computing a stored conversation again from its tokens, and comparing what each of its turns lists."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from kvgraft.base.digest import Digest
from kvgraft.connection.connection import Connection
from kvgraft.errors import FingerprintMismatch, IntegrityError
from kvgraft.formats import attestation, schedule
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.reference import Reference
from kvgraft.formats.schedule import Step
from kvgraft.formats.turn import PackedPart, StoredTurn, index_name
from kvgraft.operations import conversations
from kvgraft.transfer.packs import BundlePlace, PackSource
from kvgraft.transfer.source import Progress
from kvgraft.trust.notices import Disputed
from kvgraft_worker.base import prompt
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.base.results import Replayed
from kvgraft_worker.core.computation import Computation
from kvgraft_worker.core.model_runner import ModelRunner


@dataclass(frozen=True, slots=True)
class _Link:
    """A step's tokens, and the key of the step before it."""

    before: Digest
    tokens: Sequence[int]


def _turns(connection: Connection, runner: ModelRunner, reference: Reference) -> list[StoredTurn]:
    """Fetch a conversation, and raise unless it is whole and of this model."""
    turns, _ = conversations.fetch(connection, reference)
    last = turns[-1]
    last.require_exact()
    if last.manifest.fingerprint != runner.fingerprint.digest:
        claim = last.attestation.claim
        flags = ", ".join(f"{name} {value}" for name, value in claim.settings.items())
        raise FingerprintMismatch(
            f"the conversation {last.digest.short} is of the fingerprint {last.manifest.fingerprint.short}, "
            f"and this machine has {runner.fingerprint.digest.short}: replay it on a machine that matches "
            f"its server, which ran {claim.model or 'a model'} with {flags}"
        )
    return turns


def _steps(
    connection: Connection, runner: ModelRunner, namespace: str, turns: Sequence[StoredTurn]
) -> list[Step]:
    """Put the last turn's prompt together, from the tokens of its base and of each turn."""
    last = turns[-1].manifest
    links: dict[Digest, _Link] = {}
    if last.base:
        [base] = connection.resolver.resolve(f"{namespace}/{last.base}")
        before = last.fingerprint
        for step in runner.plan(Prompt(base.segments())):
            links[step.key] = _Link(before, step.tokens)
            before = step.key
    download = connection.resolver.source(namespace)
    packs = PackSource({}, download, download, on_lost=lambda *_: None)
    for turn in turns:
        manifest = turn.manifest
        pieces = packs.pieces(BundlePlace(manifest.bundles[0], 0), turn.token_bytes)
        data = b"".join(piece.data for piece in pieces)
        own_tokens = schedule.unpack_segments(data, (listed.tokens for listed in manifest.steps))
        before = manifest.after
        for listed, tokens in zip(manifest.steps, own_tokens, strict=True):
            links[listed.key] = _Link(before, tokens)
            before = listed.key

    segments = []
    key = last.steps[-1].key
    while link := links.pop(key, None):
        segments.append(link.tokens)
        key = link.before
    whole = Prompt(segments[::-1])
    prompt.check(whole, runner.engine)
    steps = runner.plan(whole)
    if steps[-1].key != last.steps[-1].key:
        raise IntegrityError(f"the steps of the turn {turns[-1].digest.short} are not those of its tokens")
    return steps


def _first_difference(
    runner: ModelRunner, steps: Sequence[Step], turns: Sequence[StoredTurn], progress: Progress | None
) -> tuple[StoredTurn, Dispute] | None:
    layout = runner.engine.layout
    listed: dict[Digest, list[tuple[StoredTurn, PackedPart]]] = defaultdict(list)
    for turn in turns:
        turn.check_layout(layout)
        for part in turn.parts:
            listed[part.key].append((turn, part))
    wanted = [
        [any(part.part == index for _, part in listed[step.key]) for index in range(len(layout))]
        for step in steps
    ]
    computation = Computation(runner.open(steps[-1].end), layout, lambda _: None)
    with closing(computation.run(steps, wanted, progress)) as computed:
        for number, step in enumerate(computed):
            for turn, part in listed[step.key]:
                if part.chunks != step.parts[part.part]:
                    # Every reader gets a dispute. A step's key or chunks would confirm a guess at the prompt.
                    key = index_name(turn.manifest.caller, step.key)
                    tensor = f"the {layout[part.part].group} layers"
                    return turn, Dispute(step=number, key=key, part=part.part, tensor=tensor)
    return None


def replay(
    connection: Connection, runner: ModelRunner, reference: Reference, progress: Progress | None
) -> Replayed:
    """Compute a conversation again up to one of its turns, and dispute the first that differs."""
    turns = _turns(connection, runner, reference)
    steps = _steps(connection, runner, reference.namespace, turns)
    fingerprint = runner.fingerprint
    difference = _first_difference(runner, steps, turns, runner.watching(fingerprint, progress))
    runner.require_unchanged(fingerprint, signing=True)
    if difference is None:
        return Replayed(turns[-1].digest, matches=True)
    wrong, dispute = difference
    signed = attestation.sign(connection.home.signing_key(), wrong.digest, dispute)
    connection.home.record_notices(disputes=[Disputed.of(signed)])
    connection.catalog.log.add_dispute(reference.namespace, signed.envelope)
    return Replayed(turns[-1].digest, matches=False, step=dispute.step, tensor=dispute.tensor)
