"""Finding things in the console, and keeping one's place."""

import unicodedata
from dataclasses import replace
from pathlib import Path

from kvgraft.formats.reference import Reference, tag_of_file
from kvgraft_registry.catalog import browsing
from kvgraft_worker import Corpus, Worker
from tests.support.artifacts import machine, put
from tests.support.consoles import sign_in, words
from tests.support.models import tiny, tiny_tokenizer

FILES = [
    "résumé.md",
    "就業規則.md",
    "人事/勤務　時間.txt",
    "HR/Leave policy (2026).md",
    "Änderung <b>&.md",
    "plain.md",
]


def search(page, text):
    page.get_by_label("Search tags").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.locator("tbody th bdi").all_text_contents()


def test_a_corpuss_files_are_found_and_listed_by_their_names(registry, console, page, monkeypatch):
    for name in FILES:
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(f"About {name}.")
    Path("docs/写し.md").write_text(f"About {FILES[0]}.")  # A copy has no deposit of its own.
    Corpus("docs", "docs").deposit(Worker.from_transformers(tiny(), tiny_tokenizer(), step=16))
    page.goto(f"{console}/tags")
    assert {*search(page, "")} == {f"docs:{name}" for name in (*FILES, "写し.md")}
    for name in (*FILES, "写し.md"):
        assert search(page, name) == search(page, f"default/docs:{name}") == [f"docs:{name}"]
    parts = {
        "RÉSUMÉ": 0,
        unicodedata.normalize("NFD", "résumé.md"): 0,
        "規則": 1,
        "時間 人事": 2,
        "policy (2026)": 3,
    }
    assert {text: search(page, text) for text in parts} == {t: [f"docs:{FILES[n]}"] for t, n in parts.items()}
    monkeypatch.setattr(browsing, "FEW_TAGS", 2)
    assert search(page, "就業規則.md") == ["docs:就業規則.md"]
    shown = page.locator("tbody th .digest").inner_text()
    assert registry.verify(shown)
    page.get_by_role("link", name="就業規則").click()
    assert page.locator("h1").inner_text() == "docs:就業規則.md"
    for path in ("/artifacts", "/log"):
        page.goto(console + path)
        assert "docs:就業規則.md" in words(page) and "---" not in words(page)


def test_files_are_paged_and_a_tag_without_a_path_takes_its_name_from_the_deposit(registry, console, page):
    worker = Worker.from_transformers(tiny(), step=16)
    made = worker.deposit([[5, 6]], sources={f"規則{n}.md": "sha256:" + "0" * 64 for n in range(60)})
    for number in range(60):
        name = replace(Reference("default", "docs", tag_of_file(f"規則{number}.md")), is_file=True)
        registry.connection.publisher.set_tag(name, made)
    registry.tag(made.digest, "docs:other")
    page.goto(f"{console}/tags")
    first = search(page, "規則")
    page.get_by_role("link", name="Next page").click()
    found = first + page.locator("tbody th bdi").all_text_contents()
    assert len(first) == 50 and sorted(found) == sorted(f"docs:規則{n}.md" for n in range(60))


def test_every_fingerprint_of_a_tag_is_shown_and_an_artifacts_log_is_paged(registry, console, page):
    made, *others = (put(registry, range(8), "doc", fingerprint=machine(f"m{n}")) for n in range(9))
    others.append(put(registry, range(8), fingerprint=machine("untagged")))
    for number in range(57):
        registry.tag(made.digest, f"doc:v{number}")
    page.goto(f"{console}/artifacts/{made.digest}")
    assert page.locator("mark").all_inner_texts() == [other.fingerprint["machine"] for other in others]
    events = page.locator("[data-label=Event]").all_inner_texts()
    page.get_by_role("link", name="Next page").click()
    events += page.locator("[data-label=Event]").all_inner_texts()
    assert events == ["tag"] * 58 + ["deposit", "publish"]
    assert not page.get_by_role("link", name="Next page").count()


def test_the_first_run_hint_stays_until_something_is_stored(registry, console, page):
    root = console.partition("/namespaces")[0]

    def hints():
        pages = (root, f"{root}/namespaces", console, f"{console}/artifacts")
        return {page.goto(url) and "Nothing is stored here yet" in words(page) for url in pages}

    registry.signers.register("me", "admin")
    registry.quotas.set(10**6)
    registry.connection.usage.prompt(
        "default", machine().digest, None, total=9, from_memory=0, from_registry=0
    )
    registry.stats()
    assert hints() == {True}
    put(registry, range(8))
    assert hints() == {False}


def test_the_period_stays_on_every_link_and_through_a_search(registry, console, page):
    made = put(registry, range(8), "doc")
    page.goto(console.partition("/namespaces")[0])
    page.get_by_role("link", name="7 days").click()
    for name in (
        "default",
        "Log",
        "Signers",
        "Artifacts",
        made.digest[7:19],
        "Namespaces",
        "default",
        "Tags",
    ):
        page.get_by_role("link", name=name, exact=True).first.click()
        links = page.locator("a:not(.skip, .choice a)").evaluate_all("links => links.map(link => link.href)")
        assert [link for link in links if "days=7" not in link] == [], name
    search(page, made.digest)
    assert words(page, ".choice [aria-current]") == "7 days"


def test_going_back_to_the_sign_in_page_leaves_the_visitor_signed_in(serve, page):
    replica = serve("--web", "127.0.0.1:0")
    url, token = replica.facts["web"], replica.token({"*": "read"})
    for start in ("/sign-in", "/namespaces"):
        sign_in(page, url + start, token)
        page.get_by_role("link", name="kvgraft").click()
        page.get_by_role("link", name="7 days").click()
        while page.go_back() and page.url.startswith(url):
            assert (
                page.get_by_role("button", name="Sign out").count() and not page.get_by_label("Token").count()
            )
        assert page.goto(f"{url}/sign-in").status == 200
        assert page.request.get(url, headers={"Authorization": "Bearer wrong"}).status == 401
        assert page.reload().status == 200
        page.get_by_role("button", name="Sign out").click()
        page.goto("about:blank")
