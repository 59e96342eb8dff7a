"""The command `replay`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Option

import kvgraft
from kvgraft import FingerprintMismatch, IntegrityError, InvalidInput, KvgraftError, NotFound
from kvgraft_cli.common import following, key_arguments, model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import Depositor, Replayed

_FOLLOW_SECONDS = 10
_ROUNDS_BEFORE_A_RETRY = 30


def _describe(result: "Replayed") -> str:
    if not result.matches:
        return f"DISPUTED {result.digest}: it first differs at step {result.step}, in {result.tensor}"
    notes = []
    if result.adopted:
        notes.append("signed anew")
    notes.extend(f"signed the tag {tag} anew" for tag in result.tags)
    if result.own_deposit and not notes:
        notes.append("this key deposited it, so its own replay does not count for a policy")
    return "; ".join([f"Replayed {result.digest}: every chunk is equal", *notes])


@dataclass(slots=True)
class _Replayer:
    """One run of the command: which artifacts it replays, and what has come of them."""

    registry: kvgraft.Registry
    worker: "Depositor"
    signer: str | None
    """The key whose artifacts are replayed. With None, it is those that this machine has not replayed."""
    all_namespaces: bool
    adopt: bool
    before: datetime | None
    as_json: bool
    results: list["Replayed"] = field(default_factory=list)
    failed: dict[str, KvgraftError] = field(default_factory=dict)
    """Why an artifact could not be replayed, by its reference. It is not tried again while it is here."""

    def replay(self, target: str) -> "Replayed":
        with output.progress("Replaying") as progress:
            adopt_from = self.signer if self.adopt else None
            return self.worker.replay(target, adopt=adopt_from, before=self.before, progress=progress)

    def record(self, result: "Replayed") -> None:
        self.results.append(result)
        if not self.as_json:
            output.say(_describe(result))

    def _due(self) -> Iterator[str]:
        """Yield what is to be replayed. The registry knows what each key has signed, so a restart goes on."""
        own_key = self.registry.keys.own().key
        namespaces = self.registry.namespaces.list() if self.all_namespaces else [self.registry.namespace]
        for namespace in namespaces:
            if self.signer:
                rows = self.registry.artifacts(f"{namespace}/", signed_by=self.signer)
            else:
                fingerprint = self.worker.fingerprint.digest
                rows = self.registry.artifacts(
                    f"{namespace}/", fingerprint=fingerprint, not_replayed_by=own_key
                )
            yield from (f"{namespace}/{row.digest}" for row in rows if row.kind == "state")

    def replay_due(self) -> Iterator["Replayed"]:
        """Replay each artifact that is due. One that fails does not hold up the rest."""
        for target in self._due():
            if target in self.failed:
                continue
            try:
                yield self.replay(target)
            except NotFound:
                pass  # It was removed meanwhile.
            except (IntegrityError, InvalidInput, FingerprintMismatch) as error:
                self.failed[target] = error
                output.warn(f"cannot replay {target}: {str(error).splitlines()[0]}")

    def follow(self) -> NoReturn:
        """Replay artifacts as they arrive, and print a line for each."""
        rounds = 0

        def do_round() -> float:
            nonlocal rounds
            if rounds % _ROUNDS_BEFORE_A_RETRY == 0:
                self.failed.clear()
            rounds += 1
            for result in self.replay_due():
                output.say(json.dumps(asdict(result)) if self.as_json else _describe(result))
            return _FOLLOW_SECONDS

        following.forever(do_round, outage_pause=_FOLLOW_SECONDS)

    def raise_any_failure(self) -> None:
        """Fail the command if an artifact was disputed, or else if one could not be replayed."""
        if disputed := [result for result in self.results if not result.matches]:
            first, *others = disputed
            more = f", and so do {len(others)} more" if others else ""
            raise IntegrityError(
                f"{first.digest:.19} differs from this machine's computation at step {first.step}, in "
                f"{first.tensor}{more}; the dispute is recorded"
            )
        if self.failed:
            raise next(iter(self.failed.values()))


@options.grouped
def replay(
    choice: model_options.EngineChoice,
    reference: Annotated[
        str | None,
        Argument(
            metavar="REF",
            help="A tag, or the digest of an artifact or a conversation.",
            autocompletion=options.tags,
        ),
    ] = None,
    pending: Annotated[
        bool, Option("--pending", help="All of this fingerprint that this key has not replayed.")
    ] = False,
    follow: Annotated[bool, Option("--follow", help="With --pending: keep waiting for more.")] = False,
    signed_by: Annotated[
        str | None, Option(metavar="KEY", help="All that this key signed, in every namespace unless -n.")
    ] = None,
    adopt: Annotated[
        bool, Option("--adopt", help="With --signed-by: sign what is right, and its tags, anew.")
    ] = False,
    before: Annotated[
        str | None, Option(metavar="TIME", help="With --adopt: only what was logged before this.")
    ] = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Compute artifacts again, and sign that they are right or dispute them."""
    if [reference is not None, pending, signed_by is not None].count(True) != 1:
        raise InvalidInput("give one of: a reference, --pending, or --signed-by KEY")
    if (follow and not pending) or (adopt and not signed_by) or (before and not adopt):
        raise InvalidInput(
            "--follow goes with --pending, --adopt with --signed-by, and --before with --adopt"
        )
    cutoff = options.moment(before, "--before") if before else None
    with kvgraft.connect(namespace=namespace) as registry:
        signer = key_arguments.find(registry, signed_by) if signed_by else None
        if reference is not None and registry.conversations.has_turn(reference):
            registry.conversations.require_exact(reference)
        elif reference is not None:
            # This also finds a wrong name before the slow loading of a model.
            choice = choice.to_read(registry.inspect(reference))
        replayer = _Replayer(
            registry,
            choice.load_depositor(registry),
            signer,
            # A key's end reaches every namespace, so its recovery does too.
            all_namespaces=bool(signer) and not namespace,
            adopt=adopt,
            before=cutoff,
            as_json=as_json,
        )
        if follow:
            replayer.follow()
        elif reference is not None:
            replayer.record(replayer.replay(reference))
        else:
            for result in replayer.replay_due():
                replayer.record(result)

    if as_json:
        replayed = [asdict(result) for result in replayer.results]
        failed = {target: str(error) for target, error in replayer.failed.items()}
        output.emit_json(replayed[0] if reference else {"replayed": replayed, "failed": failed})
    elif not replayer.results and not replayer.failed:
        output.say("Nothing to replay.")
    replayer.raise_any_failure()
