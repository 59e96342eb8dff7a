"""Choosing the page that answers a question, or none."""

from kvgraft_worker.library.results import Citation
from kvgraft_worker.library.storage.index import Index
from kvgraft_worker.library.storage.router import Candidate
from kvgraft_worker.library.workspace import Workspace

LEAST_RELEVANCE = -7.0
"""For the default reranker. `python -m benchmarks.corpus xquad --split tuning` shows what it trades."""

_RERANKED = 6
_FIRST_BONUS = 1.0
# With no reranker, a page must be this near, or have this much of the question's words and not be far.
_NEAR, _NOT_FAR, _COVERED = 0.5, 0.15, 0.55


def _citations(space: Workspace, candidates: list[Candidate]) -> list[Citation]:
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
    """Best first, each with its relevance. The search's own favourite wins a near tie."""
    near = space.router.nearest(current, question, space.embedder(current), "pages") if current.files else []
    if near and (reranker := space.reranker(current)):
        pages = _citations(space, near[:_RERANKED])
        scored = list(zip(reranker.relevance(question, [page.text for page in pages]), pages, strict=True))
        return sorted(scored, key=lambda pair: -pair[0] - _FIRST_BONUS * (pair[1] is pages[0]))
    fitting = [b for b in near[:1] if b.cosine >= _NEAR or (b.cosine >= _NOT_FAR and b.coverage >= _COVERED)]
    return [(LEAST_RELEVANCE, page) for page in _citations(space, fitting)]


def cite(space: Workspace, current: Index, question: str) -> Citation | None:
    return next(
        (page for score, page in ranked(space, current, question)[:1] if score >= LEAST_RELEVANCE), None
    )
