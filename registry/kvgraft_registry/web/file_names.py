"""The names of a corpus's files, where their tags have only a hash.

They are read from attestations when they are needed. An index would be one more copy for an erasure to miss.
"""

import base64
import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from kvgraft.formats.attestation import Deposit
from kvgraft.formats.reference import is_hashed, tag_of_file
from kvgraft_registry.catalog import browsing
from kvgraft_registry.catalog.database import Transaction, batches


def _named_in(envelope: bytes) -> Iterator[str]:
    """The files that a tag or a deposit names. The tag's hash proves a name, so no signature is checked."""
    with suppress(ValueError, LookupError, TypeError):  # A damaged one is for its artifact's page to report.
        claim = json.loads(base64.urlsafe_b64decode(json.loads(envelope)["payload"]))["predicate"]
        if "path" in claim:
            yield str(claim["path"])
        if "sources" in claim:
            yield from (str(source["name"]) for source in claim["sources"])


def paths(db: Transaction, rows: Sequence[Any]) -> dict[str, str]:
    """Return the path of the file that each row's tag stands for, by tag, where it is known."""
    hashed = [row for row in rows if is_hashed(row.tag)]
    found = {tag_of_file(path): path for row in hashed for path in _named_in(row.envelope)}
    # A tag that does not say its path still has it in its artifact's deposit, unless the file was renamed.
    for numbers in batches({row.artifact for row in hashed if row.tag not in found}):
        for deposits in browsing.envelopes(db, numbers, Deposit.kind).values():
            found |= {tag_of_file(path): path for envelope in deposits for path in _named_in(envelope)}
    return {row.tag: found[row.tag] for row in hashed if row.tag in found}


def _folded(text: str) -> str:
    """Normalise text for a search, since macOS writes a file's accents apart from their letters."""
    return unicodedata.normalize("NFKC", text).casefold()


def search(db: Transaction, namespace: str, text: str, after: Sequence[str] | None) -> set[tuple[str, str]]:
    """The names and tags of the files whose paths have each word of a text: enough to fill a page."""
    words = _folded(text).split()
    exact = tag_of_file(text.rpartition(":")[2])
    found: set[tuple[str, str]] = set()
    for rows in browsing.hashed_tags(db, namespace, after):
        known = paths(db, rows)
        for row in rows:
            spelled = _folded(f"{row.name}:{known.get(row.tag, row.tag)}")
            if row.tag == exact or all(word in spelled for word in words):
                found.add((row.name, row.tag))
            if len(found) > browsing.PAGE:
                return found
    return found
