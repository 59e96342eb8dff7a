"""The date that an entry's or a page's state has, if the model's chat template states one."""

from contextlib import suppress

from kvgraft.errors import FingerprintMismatch, NotFound, TrustError
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.chat import contexts, dates
from kvgraft_worker.core.worker_core import WorkerCore
from kvgraft_worker.library.storage.store import LibraryStore


def _stored(core: WorkerCore, store: LibraryStore, tag: str) -> Prompt | None:
    """Read the tag's prompt, if the template can state a date."""
    tokenizer = core.tokenizer
    if dates.is_asked_for(tokenizer):
        with suppress(NotFound, TrustError, FingerprintMismatch):
            stored = contexts.resolve(
                core.connection.resolver, store.target(tag), core.fingerprint, tokenizer, any_machine=False
            )
            assert stored
            return contexts.prompt_of(stored, tokenizer)
    return None


def date_of(core: WorkerCore, store: LibraryStore, tag: str) -> str | None:
    """Return the date with which a question grafts this tag. None if any will do, or none would."""
    stored = _stored(core, store, tag)
    return stored.date if stored else None


def is_stale(core: WorkerCore, store: LibraryStore, tag: str) -> bool:
    """Tell whether this tag would be deposited with other tokens now."""
    stored = _stored(core, store, tag)
    return stored is not None and dates.is_stale(stored, core.tokenizer, core.chats.now())
