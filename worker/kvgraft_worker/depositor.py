"""The depositor: a model that computes state for a registry."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

import kvgraft
from kvgraft.base import files, limits
from kvgraft.base.digest import Digest
from kvgraft.connection.resolver import Target
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Source
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import Reference
from kvgraft.operations import moving
from kvgraft.transfer.source import Progress, latest
from kvgraft_worker.base.arguments import require_functions
from kvgraft_worker.base.prompt import ChatRenderer, Message, Prompt, Segments, Tokenizer
from kvgraft_worker.base.results import Replayed
from kvgraft_worker.core import replay
from kvgraft_worker.core.conversations import replaying
from kvgraft_worker.core.learning import leases
from kvgraft_worker.core.learning.renewal import Renewal
from kvgraft_worker.core.model_runner import ModelRunner
from kvgraft_worker.core.worker_core import WorkerCore


class Depositor:
    """Deposits, rebuilds and replays state. Every `Worker` is one, and so is what `Worker.from_vllm` returns.

    Calls from several threads take turns.
    """

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: Tokenizer | None,
        registry: kvgraft.Registry,
        renderer: ChatRenderer | None = None,
    ) -> None:
        self.registry = registry
        self.core = WorkerCore(registry.connection, runner, tokenizer, renderer)
        """What kvgraft's own packages build on. No part of the SDK."""
        self._renewal = Renewal(registry.connection, tokenizer, self.core.chats.now)

    def looking_in(self, namespace: str) -> Self:
        """Return the same model, with its prefixes looked up in another namespace. No part of the SDK."""
        other = copy.copy(self)
        other.core = self.core.looking_in(namespace)
        return other

    @property
    def fingerprint(self) -> Fingerprint:
        """Everything that decides this worker's bits."""
        return self.core.fingerprint

    def refresh(self) -> None:
        """Measure the fingerprint again, from every weight."""
        self.core.runner.refresh()

    def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        *,
        progress: Progress | None = None,
        **fields: Any,
    ) -> Prompt:
        """Render OpenAI-style messages with the model's template.

        After a user's or a tool's message, the prompt ends where the reply starts. After any other, it
        ends where the next question starts: that is the context to deposit. `fields` are the request's
        others, such as `chat_template_kwargs`, or `user` and `cache_salt`, which name the prompt's caller.
        They can also be the template's own options, and a `date` to give it in place of today's.
        A chat that the template would not show whole is refused. `progress` may raise to cancel the call.
        """
        require_functions(progress=progress)
        return self.core.chats.prompt(messages, tools, fields, progress)

    def deposit(
        self,
        segments: Segments,
        name: str | None = None,
        *,
        sources: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Artifact:
        """Compute, sign and store a prompt's state. `sources` has file names and their `sha256:…`."""
        require_functions(progress=progress)
        tag = self._tag(name)
        if not isinstance(sources or {}, Mapping):
            raise InvalidInput("sources must map each file's name to its sha256:…")
        files = [Source(str(file), Digest(digest)) for file, digest in (sources or {}).items()]
        limits.require_at_most(limits.SOURCE_FILES, len(files), "source files")
        return self.core.deposit(segments, tag, files, progress)

    def _tag(self, name: str | None) -> Reference | None:
        return None if name is None else Reference.parse_tag(name, self.registry.namespace)

    def deposit_wanted(self) -> Artifact | None:
        """Deposit one of the prefixes that servers want for this fingerprint. None if none is waiting.

        A prefix that fails is a warning, and the next is tried. If the chat template states the date,
        the first call of a day also asks for the prefixes in use again, with that day's date.
        """
        self._renewal.post_stale(self.fingerprint)

        def deposit_dated(wanted: Prompt, progress: Progress) -> Artifact:
            return self.deposit(self._renewal.with_its_date(wanted), progress=progress)

        return leases.deposit_next(self.core.connection, self.core.runner, self.fingerprint, deposit_dated)

    def find_deposit(self, segments: Segments, name: str | None = None) -> Artifact | None:
        """This key's earlier deposit of a prompt, which it tags as `name`. It reads and computes no state."""
        return self.core.find_deposit(segments, self._tag(name))

    def rebuild(
        self,
        target: Target,
        /,
        name: str | None = None,
        *,
        plain: bool = False,
        progress: Progress | None = None,
    ) -> Artifact:
        """Deposit a trusted artifact's tokens for this machine, by default under the same tag.

        A date that its chat template states becomes today's, unless it was pinned.
        A prompt from an encrypted namespace goes only to another such, unless `plain` allows it.
        """
        require_functions(progress=progress)
        connection = self.core.connection
        namespace = self.registry.namespace
        resolved = latest(connection.resolver.resolve(target))
        deposit = connection.verifier.check(resolved)
        tag = self._tag(name)
        if resolved.tag:
            own_tag = Reference.parse(str(target), namespace)
            if tag in (None, own_tag):
                tag = replace(own_tag, rebuilt_from=resolved.edition)
        if not plain:
            moving.require_protection(connection, resolved, connection, tag.namespace if tag else namespace)
        return self.core.deposit(self.core.renewed_prompt(resolved), tag, deposit.claim.sources, progress)

    def replay(
        self,
        reference: str,
        /,
        *,
        adopt: str | None = None,
        before: datetime | None = None,
        progress: Progress | None = None,
    ) -> Replayed:
        """Compute an artifact again. Sign a replay if every chunk is equal, and a dispute if not.

        An admin can also give the digest of a stored conversation. Of that, only a dispute is signed.
        `adopt` is the id of a key that has leaked. If the artifact is right, that key's deposit and tags
        are signed anew with this machine's key: with `before`, only those logged before then.
        """
        if files.is_archive(reference):
            raise InvalidInput(f"a replay is recorded in a registry: run `kvgraft publish {reference}` first")
        leaked_key = KeyId(adopt) if adopt else None
        cutoff = before.timestamp() if before else None
        connection = self.core.connection
        runner = self.core.runner
        with runner.working(signing=True):
            runner.probe_before_signing()
            try:
                resolved = connection.resolver.resolve_for(reference, runner.fingerprint, trusted=False)
            except NotFound:
                if not self.registry.conversations.has_turn(reference):
                    raise
                last_turn = Reference.parse(reference, self.registry.namespace)
                return replaying.replay(connection, runner, last_turn, progress)
            return replay.replay(connection, runner, resolved, leaked_key, cutoff, progress)
