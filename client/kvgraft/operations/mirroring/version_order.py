"""The order of a name's versions, which a mirror keeps so that `gc --keep-last` chooses alike there."""

import math
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import TypeAlias

from kvgraft.formats.log_format import Entry
from kvgraft.rpc import log_details

Place: TypeAlias = tuple[float, ...]
"""Sorts a name's versions, oldest first. It ends with infinity, so that there is always room before it."""


class Versions:
    """The order of each name's versions, by a namespace's log."""

    def __init__(self) -> None:
        self.places: dict[str, dict[str, Place]] = defaultdict(dict)
        """The place of each version, by artifact and then by name. An artifact that is removed has none."""

    def add(self, entry: Entry) -> None:
        body = entry.body
        if not (body and body.artifact):
            return
        if entry.leaf.event in ("tag", log_details.VERSION):
            name, older_than = log_details.version_in(body.detail or body.tag.partition(":")[0])
            newer = self.places.get(older_than, {}).get(name, ())
            self.places[body.artifact][name] = (*newer[:-1], entry.index, math.inf)
        elif entry.leaf.event == "delete":
            self.places.pop(body.artifact, None)

    def lacking_in(self, other: "Versions", among: Container[str]) -> Iterator[tuple[str, str]]:
        """Yield the name and digest of each version that `other` lacks `among` artifacts, oldest first."""
        lacking = [
            (place, name, digest)
            for digest, names in self.places.items()
            if digest in among
            for name, place in names.items()
            if name not in other.places.get(digest, ())
        ]
        return ((name, digest) for _, name, digest in sorted(lacking))


class Placement:
    """The versions that a destination holds, in the source's order, during one run of a mirror."""

    def __init__(self, source: Versions, destination: Versions, unsettled: Container[str]) -> None:
        """Place the destination's versions, but for the `unsettled` ones, which are about to get a tag."""
        self._source = source
        self._held: dict[str, list[tuple[Place, str]]] = defaultdict(list)
        for digest, names in destination.places.items():
            if digest not in unsettled:
                for name in names:
                    self.add(name, digest)

    def _place(self, name: str, digest: str) -> tuple[Place, str] | None:
        place = self._source.places.get(digest, {}).get(name)
        return None if place is None else (place, digest)

    def add(self, name: str, digest: str) -> None:
        if place := self._place(name, digest):
            insort(self._held[name], place)

    def next_newer(self, name: str, digest: str) -> str:
        """Return the digest of the version that follows this one. Empty if the destination holds none."""
        place = self._place(name, digest)
        held = self._held[name]
        at = bisect_right(held, place) if place else len(held)
        return held[at][1] if at < len(held) else ""
