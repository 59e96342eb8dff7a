"""The date that an entry's or a page's state has, if the model's chat template states one."""

from contextlib import suppress

from kvgraft.errors import FingerprintMismatch, NotFound, TrustError
from kvgraft.formats.attestation import ChatFacts
from kvgraft_worker.chat import contexts, dates
from kvgraft_worker.library.storage.store import Store
from kvgraft_worker.worker import Worker


def _facts(worker: Worker, store: Store, tag: str) -> ChatFacts:
    tokenizer = worker._tokenizer
    if dates.is_asked_for(tokenizer):
        with suppress(NotFound, TrustError, FingerprintMismatch):
            stored = contexts.resolve(
                store.connection, store.target(tag), worker.fingerprint, tokenizer, fresh=False
            )
            assert stored
            return contexts.prompt_of(stored, tokenizer)._facts()
    return ChatFacts()


def date_of(worker: Worker, store: Store, tag: str) -> str | None:
    """The date with which a question grafts this tag. None if any will do, or none would."""
    return _facts(worker, store, tag).date or None


def is_stale(worker: Worker, store: Store, tag: str) -> bool:
    """Whether this tag would be deposited with another date today."""
    return dates.is_stale(_facts(worker, store, tag), worker._chats.now())
