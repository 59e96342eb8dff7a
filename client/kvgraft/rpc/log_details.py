"""What a registry writes in a log entry's `detail` for its mirrors to read. See docs/format.md."""

import math
import re

VERSION = "version"
"""The event by which an artifact that has no tag becomes a version of a name."""


def of_disuse(seconds: float) -> str:
    """Write the detail for the `untag` and `delete` of an artifact that nobody has used for this long."""
    return f"unused for {max(math.ceil(seconds), 1)} s"


def disuse_in(detail: str) -> int | None:
    """Read the seconds of disuse from a removal's detail. Return None if it had another reason."""
    found = re.fullmatch(r"unused for ([1-9][0-9]{0,17}) s", detail)
    return int(found[1]) if found else None


def of_version(name: str, older_than: str) -> str:
    """Write the detail for a version that goes just before `older_than`, or last if that is empty."""
    return f"{name} before {older_than}" if older_than else name


def version_in(detail: str) -> tuple[str, str]:
    """Read the name and the `older_than` from a version's detail."""
    name, _, older_than = detail.partition(" before ")
    return name, older_than
