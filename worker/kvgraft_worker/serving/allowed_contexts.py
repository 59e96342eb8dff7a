"""Which stored contexts a request may name. Whoever can name one can have the model read it out."""

from collections.abc import Sequence

from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import Reference, TagPattern


class AllowedContexts:
    """The contexts that requests may name.

    They are those that the operator preloaded or allowed. With an API key and no list, they are all of them.
    """

    def __init__(self, namespace: str, allowed: Sequence[str], *, has_key: bool) -> None:
        """Parse `allowed`, each of which is a pattern of tags or a digest."""
        self._namespace = namespace
        self._allows_all = has_key and not allowed
        self._references: list[Reference] = []
        self._patterns: list[TagPattern] = []
        for given in allowed:
            if not given:
                raise InvalidInput(
                    "--allow-context is empty: give a reference, or a pattern such as 'docs:*'"
                )
            if given.rpartition("/")[2].startswith("sha256:") or "@" in given:
                self._references.append(Reference.parse(given, namespace))
            else:
                self._patterns.append(TagPattern.parse(given, namespace))

    def add_preloaded(self, given: str, digest: str | None) -> None:
        """Allow a reference, and the `digest` that it named at start-up."""
        reference = Reference.parse(given, self._namespace)
        self._references.append(reference)
        if digest:
            self._references.append(Reference(reference.namespace, digest=digest))

    def allows(self, asked: Reference) -> bool:
        return (
            self._allows_all
            or any(_is_the_same(asked, reference) for reference in self._references)
            or any(_is_matched(asked, pattern) for pattern in self._patterns)
        )


def _is_the_same(asked: Reference, allowed: Reference) -> bool:
    if allowed.digest:
        return asked.namespace == allowed.namespace and asked.digest.startswith(allowed.digest)
    return asked == allowed


def _is_matched(asked: Reference, pattern: TagPattern) -> bool:
    if asked.namespace != pattern.namespace:
        return False
    if asked.digest:
        # The name in `name@sha256:…` proves nothing, so only a whole namespace covers a digest.
        return pattern == TagPattern(pattern.namespace)
    return pattern.matches(f"{asked.name}:{asked.tag}")
