"""A worker's side of stored conversations. A call hands its prompt over, and one thread does the rest."""

from collections.abc import Callable, Sequence

from kvgraft.catalog.conversations import StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.formats.schedule import Step
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.core.conversations.drafting import ComputedPrompt
from kvgraft_worker.core.conversations.finder import CallersPrompt
from kvgraft_worker.core.conversations.probing import Prober
from kvgraft_worker.core.conversations.sender import TurnSender
from kvgraft_worker.core.conversations.visit import ConversationVisit
from kvgraft_worker.core.model_runner import GraftingRunner


class ConversationStore(TurnSender):
    """Stores the turns that a worker computes, on a thread of its own. Made by `Worker.store_conversations`.

    `stored` counts the turns that are in the registry. `dropped` counts the prompts that were given up, as in
    an outage. The next turn of a conversation stores what those would have.
    """

    def __init__(
        self,
        connection: Connection,
        namespace: str,
        runner: GraftingRunner,
        tokenizer: Tokenizer | None,
        follow_purges: Callable[[], None],
    ) -> None:
        super().__init__(connection, namespace, runner.kept, tokenizer)
        self._runner = runner
        self._purge = follow_purges
        self._prober = Prober(runner, self._backlog)
        runner.kept.forget()  # No probe has vouched for what was computed before.
        self._start()

    def visit(self, caller: HashedCaller, prompt: Prompt, steps: Sequence[Step]) -> ConversationVisit | None:
        """Begin a prompt's dealings with its caller's conversation, if it has any. No part of the SDK."""
        runner = self._runner
        terms = self._finder.terms
        sent = CallersPrompt(caller, runner.fingerprint.digest, runner.engine.layout, steps)
        if self.is_closed or terms is None or not self._stores(sent, terms):
            return None
        return ConversationVisit(
            self._finder, self._connection.resolver, runner, terms, sent, prompt, self._add
        )

    def _stores(self, sent: CallersPrompt, terms: StoringTerms) -> bool:
        """Tell whether a prompt is to be stored, and warn if that is only for want of a caller."""
        if terms.settings.enabled and not sent.is_stored_under(terms):
            self._warn(
                "no caller",
                "a request names no caller: set its `user`, or have an admin run "
                f"`kvgraft namespace conversations {self.namespace} --one-user`",
            )
        return sent.is_stored_under(terms)

    def _add(self, computed: ComputedPrompt) -> None:
        self._backlog.add(computed)
        if self._runner.is_shared:  # The program could change the model, and change it back.
            self._prober.confirm(capacity=0)
        self._loop.wake()

    def _confirm_if_due(self) -> float:
        self._prober.confirm_if_due()
        return self._prober.lull

    def _confirm_now(self) -> None:
        self._prober.confirm_now()

    def _follow_purges(self) -> None:
        """Empty the memory after an erasure. A worker that is busy does that itself, before its next call."""
        if self._runner.lock.acquire(blocking=False):
            try:
                self._purge()
            finally:
                self._runner.lock.release()
