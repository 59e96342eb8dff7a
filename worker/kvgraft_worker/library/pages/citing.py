"""Choosing the page that answers a question, or none."""

from kvgraft_worker.library.results import Citation
from kvgraft_worker.library.storage.index import Index
from kvgraft_worker.library.storage.router import SearchHit
from kvgraft_worker.library.workspace import Workspace

LEAST_RELEVANCE = -7.0
"""For the default reranker. `python -m benchmarks.corpus xquad --split tuning` shows what it trades."""

_RERANKED = 6
_FIRST_BONUS = 1.0
# With no reranker, a page must be this near, or have this much of the question's words and not be far.
_NEAR = 0.5
_NOT_FAR = 0.15
_COVERED = 0.55


def _citations(space: Workspace, candidates: list[SearchHit]) -> list[Citation]:
    found = {}
    for digest in {each.shelf for each in candidates}:
        shelf = space.store.shelf(digest)
        for each in candidates:
            if each.shelf == digest:
                page = shelf.pages[each.place]
                found[each] = Citation(
                    shelf.file, page.first_line, page.last_line, page.text, page.section or None
                )
    return [found[each] for each in candidates]


def ranked(space: Workspace, current: Index, question: str) -> list[tuple[float, Citation]]:
    """List the pages that may answer a question, best first, each with its relevance."""
    near = space.router.nearest(current, question, space.embedder(current), "pages") if current.files else []
    if near and (reranker := space.reranker(current)):
        pages = _citations(space, near[:_RERANKED])
        scored = list(zip(reranker.relevance(question, [page.text for page in pages]), pages, strict=True))

        def merit(pair: tuple[float, Citation]) -> float:
            """Favour the search's own first page, so that it wins a near tie."""
            relevance, page = pair
            return relevance + _FIRST_BONUS if page is pages[0] else relevance

        return sorted(scored, key=merit, reverse=True)
    fitting = [best for best in near[:1] if _is_near_enough(best)]
    return [(LEAST_RELEVANCE, page) for page in _citations(space, fitting)]


def _is_near_enough(candidate: SearchHit) -> bool:
    return candidate.cosine >= _NEAR or (candidate.cosine >= _NOT_FAR and candidate.coverage >= _COVERED)


def cite(space: Workspace, current: Index, question: str) -> Citation | None:
    """Return the best page for a question, if it is relevant enough."""
    pages = ranked(space, current, question)
    if not pages:
        return None
    relevance, best = pages[0]
    return best if relevance >= LEAST_RELEVANCE else None
