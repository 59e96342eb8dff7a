"""Namespaces, their quotas, and whether they learn, store conversations or are encrypted."""

from datetime import timedelta

from kvgraft.catalog import Catalog
from kvgraft.catalog.conversations import ConversationSettings
from kvgraft.catalog.encryption import Encryption
from kvgraft.catalog.learning import Learning
from kvgraft.catalog.usage import Usage
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.operations import encryption
from kvgraft.operations.encryption import Destroyed
from kvgraft.transfer.source import Progress


class Namespaces:
    """`registry.namespaces`: the namespaces and their settings. The first write creates a namespace."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._catalog = connection.catalog
        self._namespace = connection.namespace

    def learning(self, namespace: str | None = None) -> Learning:
        """Tell whether a namespace learns: by default, the registry's own."""
        return self._catalog.learning.get(namespace or self._namespace)

    def set_learning(
        self, enabled: bool, namespace: str | None = None, *, keep: timedelta | None = None
    ) -> Learning:
        """Turn learning on or off, as the namespace's admin. Turning it off drops what is wanted."""
        if type(enabled) is not bool:
            raise InvalidInput(f"learning is True or False, not {enabled!r:.60}")
        if keep is not None and not (isinstance(keep, timedelta) and keep > timedelta(0)):
            raise InvalidInput("the time to keep what is learned must be above zero")
        self._catalog.learning.set(namespace or self._namespace, enabled, keep)
        return self.learning(namespace)

    def conversations(self, namespace: str | None = None) -> ConversationSettings:
        """Tell whether a namespace stores conversations: by default, the registry's own."""
        return self._catalog.conversations.settings(namespace or self._namespace)

    def set_conversations(
        self,
        enabled: bool,
        namespace: str | None = None,
        *,
        keep: timedelta | None = None,
        one_user: bool | None = None,
    ) -> ConversationSettings:
        """Turn the storing of conversations on or off, as the namespace's admin. Off removes them all.

        With `one_user`, those of requests that name nobody are stored too. What is None stays as it is.
        """
        if type(enabled) is not bool or not (one_user is None or type(one_user) is bool):
            raise InvalidInput("enabled and one_user are True or False")
        if keep is not None and not (isinstance(keep, timedelta) and keep > timedelta(0)):
            raise InvalidInput("the time to keep a conversation must be above zero")
        self._catalog.conversations.set(namespace or self._namespace, enabled, keep, one_user)
        return self.conversations(namespace)

    def encryption(self, namespace: str | None = None) -> Encryption:
        """Tell whether a namespace is encrypted, and how far its conversion has got."""
        return self._catalog.encryption.status(namespace or self._namespace)

    def encrypt(
        self,
        namespace: str | None = None,
        *,
        rotate: bool = False,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> Encryption:
        """Encrypt a namespace for good or, with `rotate`, replace its key. It needs admin.

        What it holds is converted while it stays in use. A server goes on with that if you do not `wait`.
        """
        return encryption.encrypt(self._connection, namespace or self._namespace, rotate, wait, progress)

    def destroy(
        self, namespace: str, /, *, dry_run: bool = False, progress: Progress | None = None
    ) -> Destroyed:
        """Remove all that an encrypted namespace holds, and drop its key. This cannot be undone."""
        return encryption.destroy(self._connection, namespace, dry_run, progress)

    def list(self) -> list[str]:
        """List the namespaces that the caller can read and that were written to, or else the current one."""
        return self._connection.readable_namespaces()


class Quotas:
    """`registry.quotas`: limits on stored bytes. `namespace` defaults to the registry's own."""

    def __init__(self, catalog: Catalog, namespace: str) -> None:
        self._usage = catalog.usage
        self._namespace = namespace

    def get(self, namespace: str | None = None) -> Usage:
        """Return what a namespace stores, and its quota."""
        return self._usage.get(namespace or self._namespace)

    def set(self, quota_bytes: int | None, namespace: str | None = None) -> Usage:
        """Set a quota, or with None remove it. The caller must be an admin of every namespace."""
        if quota_bytes is not None and not (type(quota_bytes) is int and 0 <= quota_bytes < 1 << 62):
            raise InvalidInput(f"a quota is a whole number of bytes, or None, not {quota_bytes!r:.60}")
        self._usage.set_quota(namespace or self._namespace, quota_bytes)
        return self.get(namespace)
