"""What each page shows. A page gets a visit, and returns the variables of its template."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError, NotFound
from kvgraft.formats import log_format
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Entry
from kvgraft.formats.reference import DEFAULT_NAMESPACE
from kvgraft.rpc.calls import Right
from kvgraft.trust.notices import dispute_in
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import artifacts, browsing, transparency_log
from kvgraft_registry.catalog.browsing import PAGE
from kvgraft_registry.catalog.database import identity
from kvgraft_registry.web import file_names
from kvgraft_registry.web.history import History, Totals
from kvgraft_registry.web.standing import Judge
from kvgraft_registry.web.visit import Visit
from kvgraft_registry.web.withdrawals import Withdrawals

_TAGS_IN_A_CELL = 3


@dataclass(frozen=True, slots=True)
class ShownTag:
    """A tag as a page shows it, with whether a client would follow it."""

    reference: str
    """As commands take it: `name:tag`."""
    label: str
    """The same, but with a file's path in place of its hash."""
    signer: KeyId
    immutable: bool
    refusal: str
    """Why a client would not follow it."""


def _labels(visit: Visit, rows: Sequence[Any]) -> list[str]:
    paths = file_names.paths(visit.db, rows)
    return [f"{row.name}:{paths.get(row.tag, row.tag)}" for row in rows]


def shown_tags(visit: Visit, judge: Judge, rows: Sequence[Any]) -> list[ShownTag]:
    return [
        ShownTag(f"{row.name}:{row.tag}", label, KeyId(row.signer), row.immutable, judge.tag_refusal(row))
        for row, label in zip(rows, _labels(visit, rows), strict=True)
    ]


def _paged(rows: Sequence[Any], **last: Any) -> dict[str, Any]:
    """Return the variables of one page of rows.

    `last` has a function for each parameter of the next page, which takes this page's last row.
    """
    following = {name: of(rows[PAGE - 1]) for name, of in last.items()} if len(rows) > PAGE else None
    return {"rows": rows[:PAGE], "following": following}


def require_namespace(visit: Visit) -> None:
    named = {"", DEFAULT_NAMESPACE, *visit.caller.grants}
    if visit.namespace not in named and not browsing.is_used(visit.db, visit.namespace):
        raise NotFound(f"there is no namespace {visit.namespace}")


def digest_searched(visit: Visit) -> str | None:
    """Return the digest that the visitor searched for, or None if the search is for something else.

    Bare digits may also be part of a tag, so they count only if an artifact has them.
    """
    if not (found := re.fullmatch("(?:.*[/@])?(sha256:)?([0-9a-f]{8,64})", visit.text("q"))):
        return None
    digest = f"sha256:{found[2]}"
    return digest if found[1] or artifacts.find(visit.db, visit.namespace, digest) else None


def namespaces(visit: Visit) -> dict[str, Any]:
    names = artifacts.namespaces(
        visit.db, visit.text("after"), visit.caller.grants, PAGE + 1, with_stats=True
    )
    period = visit.period
    use: dict[str, Totals] = defaultdict(Totals)
    for namespace, name, amount in browsing.totals_by_namespace(visit.db, names, period.first_day):
        use[namespace].amounts[name] = round(amount)
    is_whole = len(names) <= PAGE and not visit.text("after")
    return _paged(names, after=str) | {
        "period": period,
        "use": use,
        "quotas": browsing.quota_of(visit.db, names),
        "is_empty": is_whole and not any(use[name].artifacts for name in names),
    }


def overview(visit: Visit) -> dict[str, Any]:
    period = visit.period
    scope: list[str] | None = list(visit.caller.grants)
    if visit.namespace:
        scope = [visit.namespace]
    elif EVERY in visit.caller.grants:
        scope = None
    history = History.of(browsing.totals_by_day(visit.db, scope, period.first_day), period)
    shown = {"history": history, "period": period}
    if visit.namespace:
        return shown | {"quota": browsing.quota_of(visit.db, [visit.namespace]).get(visit.namespace)}
    return shown | namespaces(visit)


def _tag_rows(visit: Visit, text: str, *, inside: bool) -> Sequence[Any]:
    after = visit.text("after").split(":", 2)
    if after != [""] and len(after) != 3:
        raise InvalidInput("`after` is not a place that this console gave")
    place = [*after[:2], Digest(after[2])] if after != [""] else None
    words = text.removeprefix(f"{visit.namespace}/").replace("*", " ").strip()
    files = file_names.search(visit.db, visit.namespace, words, place) if inside else ()
    return browsing.tag_page(
        visit.db, visit.namespace, words.replace("/", "--"), place, inside=inside, also=files
    )


def _of_listed(visit: Visit, judge: Judge, rows: Sequence[Any]) -> dict[str, Any]:
    """The variables of the cells that describe the artifacts of a list."""
    last_reads = browsing.last_reads(visit.db, [row.id for row in rows])
    return {"standings": judge.of_rows(rows), "last_reads": last_reads}


def tags(visit: Visit) -> dict[str, Any]:
    text = visit.text("q")
    could_start_a_tag = re.fullmatch(r"[\w.:/*-]*", text, re.ASCII)
    inside = bool(text) and (
        bool(visit.text("inside"))
        or not could_start_a_tag
        or browsing.has_few_tags(visit.db, visit.namespace)
    )
    rows = _tag_rows(visit, text, inside=inside)
    withdrawals = Withdrawals(visit)
    judge = Judge(visit, withdrawals)
    return (
        _paged(rows, after=lambda row: f"{row.name}:{row.tag}:{row.fingerprint}")
        | _of_listed(visit, judge, rows[:PAGE])
        | {"tags": shown_tags(visit, judge, rows[:PAGE]), "q": text, "inside": inside, "keys": withdrawals}
    )


def artifact_list(visit: Visit) -> dict[str, Any]:
    rows = browsing.artifact_page(visit.db, visit.namespace, visit.before)
    withdrawals = Withdrawals(visit)
    judge = Judge(visit, withdrawals)
    held = defaultdict(list)
    for tag in browsing.tags_of(visit.db, visit.namespace, [row.digest for row in rows[:PAGE]]):
        held[tag.artifact].append(tag)
    shown = {row.id: shown_tags(visit, judge, held[row.id][:_TAGS_IN_A_CELL]) for row in rows[:PAGE]}
    return (
        _paged(rows, before=lambda row: row.id)
        | _of_listed(visit, judge, rows[:PAGE])
        | {"tags": shown, "tag_counts": {number: len(held[number]) for number in shown}, "keys": withdrawals}
    )


def signer_list(visit: Visit) -> dict[str, Any]:
    return {"keys": Withdrawals(visit)}


@dataclass(frozen=True, slots=True)
class _DamagedEntry:
    """A row of the log that cannot be read. A table lists it with the reason."""

    index: int
    damage: str
    body: None = None


def _entry(row: Any) -> Entry | _DamagedEntry:
    try:
        entry = Entry.parse(row.number, row.leaf, row.body)
    except IntegrityError as error:
        return _DamagedEntry(row.number, str(error))
    return entry if entry.body else _DamagedEntry(row.number, f"log entry {row.number} has lost its body")


def entries(visit: Visit, withdrawals: Withdrawals, rows: Sequence[Any]) -> dict[str, Any]:
    """The variables of the table of log entries."""
    found = [_entry(row) for row in rows]
    hiding = [
        e.body.artifact for e in found if e.body and e.body.artifact and log_format.is_hidden(e.body.tag)
    ]
    held = browsing.tags_of(visit.db, visit.namespace, hiding)
    spelled = {
        log_format.hidden(f"{tag.name}:{tag.tag}"): label
        for tag, label in zip(held, _labels(visit, held), strict=True)
    }
    return _paged(found, before=lambda entry: entry.index) | {"spelled": spelled, "keys": withdrawals}


def log(visit: Visit) -> dict[str, Any]:
    scopes = [visit.namespace, log_format.PUBLIC, *[EVERY] * visit.caller.can(Right.ADMIN, EVERY)]
    whole = {"size": identity(visit.db).log_size, "origin": transparency_log.origin(visit.db)}
    return entries(visit, Withdrawals(visit), browsing.log_page(visit.db, scopes, visit.before)) | whole


def disputes(visit: Visit) -> dict[str, Any]:
    rows = browsing.dispute_page(visit.db, visit.namespace, visit.before)
    shown = entries(visit, Withdrawals(visit), rows)
    claims = {}
    for entry in shown["rows"]:
        with suppress(KvgraftError):  # A damaged one is listed without its details.
            claims[entry.index] = dispute_in(entry).claim
    return shown | {"claims": claims}
