"""An admin's view of the conversations that a namespace stores."""

from collections.abc import Iterator
from contextlib import suppress

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.catalog.conversations import ConversationSummary, ErasedConversations
from kvgraft.connection.connection import Connection
from kvgraft.errors import Denied, InvalidInput, NotFound
from kvgraft.formats import turn
from kvgraft.formats.reference import Reference


def _digest_of(caller: str) -> Digest:
    if not isinstance(caller, str) or not caller:
        raise InvalidInput(f"a caller is a name that is not empty, such as a user's id, not {caller!r:.60}")
    return turn.name_digest(caller)


class Conversations:
    """`registry.conversations`: those that the namespace stores. Each call needs admin.

    A `caller` is what requests gave as `user`, `safety_identifier`, `prompt_cache_key` or `cache_salt`.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._calls = connection.catalog.conversations

    def list(self, caller: str | None = None) -> Iterator[ConversationSummary]:
        """List all the conversations or one caller's, oldest first."""
        return self._calls.listing(self._connection.namespace, None if caller is None else _digest_of(caller))

    def has_turn(self, reference: str, /) -> bool:
        """Tell whether a reference is the digest of a stored turn. Only an admin is ever told that it is."""
        if files.is_archive(reference):
            return False
        parsed = Reference.parse(reference, self._connection.namespace)
        with suppress(Denied, NotFound):
            return bool(parsed.digest and self._calls.get(parsed.namespace, parsed.digest))
        return False

    def erase(self, caller: str, /) -> ErasedConversations:
        """Destroy all of one caller's conversations, and have every worker empty its memory."""
        namespace = self._connection.namespace
        erased = self._calls.erase(namespace, _digest_of(caller))
        self._connection.verifier.log.sync(namespace)  # This home purges itself like any other.
        return erased
