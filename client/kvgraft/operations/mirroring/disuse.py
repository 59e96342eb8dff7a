"""Removals for disuse. A source cannot see its mirrors' clients, so each mirror judges by its own."""

from collections import defaultdict
from collections.abc import Iterable

from kvgraft.catalog.retention import RetentionCalls
from kvgraft.formats import log_format
from kvgraft.formats.log_format import Entry
from kvgraft.rpc import log_details


class Expired:
    """What a namespace has removed only because nobody used it there, by its log."""

    def __init__(self) -> None:
        self.artifacts: dict[str, int] = {}
        """For how many seconds each had to be unused."""
        self.tags: dict[str, dict[object, str]] = {}
        """The artifact that each tag held, by its hidden form and then by fingerprint."""
        self._fingerprints: dict[str, set[object]] = defaultdict(set)
        """The fingerprints that each tag holds now."""

    def add(self, entry: Entry) -> None:
        if not (body := entry.body):
            return
        event = entry.leaf.event
        seconds = log_details.disuse_in(body.detail)
        tag = body.tag and log_format.hidden(body.tag)
        if event == "delete" and seconds:
            self.artifacts[str(body.artifact)] = seconds
        elif event == "publish" or entry.erasure:
            self.artifacts.pop(str(body.artifact), None)
        elif event == "tag":
            self._fingerprints[tag].add(body.fingerprint)
            self.tags.get(tag, {}).pop(body.fingerprint, None)
        elif event == "untag":
            self._fingerprints[tag].discard(body.fingerprint)
            if seconds:
                self.tags.setdefault(tag, {})[body.fingerprint] = str(body.artifact)
            elif not self._fingerprints[tag]:
                self._forget(tag)
        elif (event, body.detail) == (log_format.OTHER_NOTICE, log_format.DESTROY):
            self.artifacts.clear()
            self.tags.clear()

    def _forget(self, tag: str) -> None:
        """Forget a tag's expired values. Somebody has removed the whole tag, and so means those too."""
        for digest in self.tags.pop(tag, {}).values():
            if not any(digest in values.values() for values in self.tags.values()):
                self.artifacts.pop(digest, None)

    def remove_from(self, retention: RetentionCalls, namespace: str, digests: Iterable[str]) -> int:
        """Remove those of these artifacts that a mirror has not used for as long. Returns how many went."""
        by_seconds = defaultdict(list)
        for digest in digests:
            by_seconds[self.artifacts[digest]].append(digest)
        return sum(retention.expire(namespace, group, seconds) for seconds, group in by_seconds.items())
