"""The console, in a real browser."""

import json
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import urllib3

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats import attestation
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit, Dispute, Replay, Source
from kvgraft.formats.keys import SigningKey
from kvgraft.v1 import registry_pb2 as pb
from tests.support import browsers, servers
from tests.support.artifacts import Made, attest, key_of, machine, put, sql
from tests.support.consoles import sign_in, words

MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}&amp;"
TABS = ("", "/tags", "/artifacts", "/signers", "/log", "/disputes")


@pytest.fixture(scope="module")
def filled(tmp_path_factory, postgres):
    """A replica with TLS, and two namespaces. Every name that may have markup has some."""
    folder = tmp_path_factory.mktemp("console")
    flags = ["--web", "127.0.0.1:0", "--database", postgres.new_database(), *servers.certificate(folder)]
    with servers.Replica(folder, *flags) as replica:
        replica.admin, checker = replica.token({"*": "admin"}, MARKUP), SigningKey()
        options = {"token": replica.admin, "ca_cert": folder / "tls.crt", "home": folder / "client"}
        with kvgraft.connect(replica.address, namespace="team", **options) as registry:
            registry.signers.register("me", name="builder")
            registry.signers.register(checker.id, name="checker")
            replica.made = made = Made(range(8), key_of(registry))
            claim = Deposit(model=MARKUP, time=MARKUP, sources=(Source(MARKUP, Digest.of(b"")),))
            made.artifact = Artifact(
                made.artifact.data, [attestation.sign(key_of(registry), made.digest, claim).envelope]
            )
            made.publish(registry, "handbook:v1")
            other = put(registry, range(8), "handbook:v1", fingerprint=machine(MARKUP))
            attest(registry, made, checker, Replay())
            attest(registry, other, checker, Dispute(step=1, key=other.steps[1].key, tensor=MARKUP))
            for number in range(55):
                registry.tag(made.digest, f"docs:leave-{number:02}.txt")
            put(registry, range(20, 28), "private/payroll")
            replica.erased = put(registry, range(30, 38), "mistake").digest
            with pytest.raises(kvgraft.IncompleteErasure):  # No tokenizer can compare the two models' ids.
                registry.erase("mistake")
            uses = [
                pb.Use(artifact=made.digest, result="hit", requests=30, tokens=240, microseconds=45_000_000),
                pb.Use(result="nothing stored", requests=10),
            ]
            for use in uses:
                use.fingerprint = made.fingerprint.digest
            report = pb.ReportUseRequest(namespace="team", id=secrets.token_hex(16), uses=uses)
            report.prompts.add(
                fingerprint=made.fingerprint.digest, total=400, from_memory=200, from_registry=40
            )
            registry.connection.catalog.service.call(report, pb.ReportUseResponse)
            replica.stored = registry.quotas.set(10**6).stored_bytes
        replica.url = replica.facts["web"]
        replica.paths = [
            "/",
            "/namespaces",
            *(f"/namespaces/team{tab}" for tab in (*TABS, f"/artifacts/{made.digest}")),
        ]
        yield replica


def test_each_page_shows_what_is_there_and_markup_stays_text(page, filled):
    sign_in(page, filled.url + "/namespaces/team", filled.admin)
    assert words(page, ".tiles") == (
        "Not computed 60.0% of 400 prompt tokens From the registry 10.0% 40 tokens "
        "From workers' memory 50.0% 200 tokens "
        f"Stored {filled.stored} B of a quota of 1.0 MB Artifacts 2 stored now"
    )
    assert (
        page.locator("figure svg").count() == 3
        and page.locator("svg .second").first.bounding_box()["height"] > 50
    )
    [cookie] = page.context.cookies()
    assert cookie["secure"] and cookie["httpOnly"] and filled.admin not in cookie["value"]
    shown = {
        "Tags": ["docs:leave-00.txt", MARKUP],
        "Artifacts": ["handbook:v1", MARKUP],
        "Signers": ["builder active", "checker active"],
        "Log": ["erase", "mistake:latest", MARKUP],
        "Disputes": ["checker", MARKUP],
    }
    for tab, expected in shown.items():
        page.get_by_role("link", name=tab, exact=True).click()
        assert [each for each in expected if each not in words(page)] == [] and page.locator(
            "h1"
        ).inner_text() == tab
        assert not page.locator("main img, script").count()

    page.goto(filled.url + filled.paths[-1])
    assert page.locator("mark").all_inner_texts() == [MARKUP] and not page.locator("main img, script").count()
    assert "deposit builder" in words(page, "[aria-label=Signatures]") and "replay checker" in words(page)
    assert f"kvgraft pull team/{filled.made.digest}" in words(
        page, "pre"
    ) and f"MODEL is the folder, file or hub name of {MARKUP}." in words(page)
    assert "Hits: 30" in words(page) and page.locator("[aria-label='Log entries'] tbody tr").count() == 50
    assert page.goto(f"{filled.url}/namespaces/team/artifacts/{filled.erased[:19]}").status == 404
    assert f"was erased by {MARKUP}" in words(page)


def test_tags_are_searched_and_paged_by_keyboard(page, filled):
    sign_in(page, filled.url + "/namespaces/team/tags", filled.admin)

    def press(key, until):
        for _ in range(80):
            page.keyboard.press("Tab")
            if page.locator(f"{until}:focus").count():
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
                page.keyboard.type(key)
                with page.expect_navigation():
                    page.keyboard.press("Enter")
                return page.locator("tbody th").all_inner_texts()
        pytest.fail(f"the keyboard does not reach {until}")

    assert press("LEAVE txt", "[name=q]") + press("", "[rel=next]") == [
        f"docs:leave-{n:02}.txt" for n in range(55)
    ]
    page.get_by_label("Search tags").fill(MARKUP + "%_")
    page.get_by_role("button", name="Search").click()
    assert f"No tag matches {MARKUP}%_." in words(page)
    page.get_by_label("Search tags").fill(filled.made.digest[7:19])
    page.get_by_role("button", name="Search").click()
    assert filled.made.digest in words(page)


_LEAST_CONTRAST = """() => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(c => ((c / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.startsWith("rgba") ? behind(node.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("body *")].filter(node => node.textContent.trim());
  return Math.min(...texts.map(node => {
    const style = getComputedStyle(node), own = node.tagName == "text" ? style.fill : style.color;
    const ratio = light(own) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


_OFF_THE_SCREEN = """() => [...document.querySelectorAll("tbody th, tbody td, tbody a, pre, .tile")].filter(
  node => node.getBoundingClientRect().right > innerWidth || node.scrollWidth > (node.clientWidth || 1e9) + 1
).map(node => node.textContent)"""


@pytest.mark.parametrize(
    ("scheme", "background", "width"),
    [("light", "rgb(245, 246, 245)", 390), ("dark", "rgb(16, 21, 19)", 360)],
)
def test_every_page_fits_a_phone_and_can_be_read(browser, filled, scheme, background, width):
    with browsers.visitor(browser, color_scheme=scheme, viewport={"width": width, "height": 700}) as page:
        sign_in(page, filled.url, filled.admin)
        for path in filled.paths:
            reply = page.goto(filled.url + path)
            assert reply.status == 200 and "default-src 'none'" in reply.headers["content-security-policy"]
            assert page.evaluate("document.documentElement.scrollWidth") == width, path
            assert page.evaluate(_OFF_THE_SCREEN) == [], path
            assert page.evaluate(_LEAST_CONTRAST) >= 4.5, path
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background


def test_a_token_sees_only_what_it_may_read_and_its_session_ends_with_it(page, filled):
    sign_in(page, filled.url, "kvg1_wrong")
    assert "does not know this token" in words(page, "[role=alert]")
    sign_in(page, filled.url, filled.token({"private": "read"}))
    assert "private" in words(page) and "team" not in words(page) and "no prompt was reported" in words(page)
    for path in filled.paths[2:]:
        assert page.goto(filled.url + path).status == 403
        assert "lacks the read right in the namespace team" in words(page)
    page.goto(filled.url + "/namespaces/private/log")
    assert "payroll" in words(page) and "token-create" not in words(page) and "handbook" not in words(page)
    page.get_by_role("button", name="Sign out").click()

    sign_in(page, filled.url, filled.token({"team": "read"}, lifetime=2))
    assert page.locator("h1").inner_text() == "Overview"
    time.sleep(2)
    assert page.reload().status == 401 and "has expired" in words(page, "[role=alert]")


def test_bad_requests_get_a_page_that_says_why(filled):
    pool = urllib3.PoolManager(
        ca_certs=str(filled.folder / "tls.crt"), headers={"Authorization": f"Bearer {filled.admin}"}
    )
    team = "/namespaces/team"
    for path, status in {
        "/?days=5": 400,
        "/namespaces?after=%00": 400,
        f"{team}/log?before=-1": 400,
        f"{team}/tags?after=a:b:c": 400,
        f"{team}/tags?q=" + "x" * 500: 400,
        f"{team}/artifacts/nonsense": 400,
        "/namespaces/a%20b": 400,
        f"{team}/artifacts/sha256:00000000": 404,
        "/namespaces/typo": 404,
        "/static/../app.py": 404,
        f"/sign-in?key={filled.admin}": 401,
    }.items():
        reply = pool.request("GET", filled.url + path)
        assert (reply.status, b"<h1>" in reply.data, "Content-Security-Policy" in reply.headers) == (
            status,
            True,
            True,
        ), path
    assert pool.request("DELETE", filled.url + team).status == 405

    def post(following, **headers):
        fields = {"token": filled.admin, "next": following}
        return pool.request(
            "POST",
            filled.url + "/sign-in",
            fields=fields,
            headers=headers,
            encode_multipart=False,
            redirect=False,
        )

    assert [post(to).headers["Location"] for to in (team, "//127.0.0.2/", "/\\127.0.0.2")] == [team, "/", "/"]
    assert post("/", **{"Sec-Fetch-Site": "cross-site"}).status == 403 and post("x" * 20_000).status == 400


def test_the_embedded_registry_from_empty_to_large(page, cli):
    command = [sys.executable, "-m", "kvgraft_cli", "web", "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            link = json.loads(process.stdout.readline())["web"]
            url = link.partition("/sign-in")[0]
            assert page.goto(url).status == page.goto(link + "x").status == 401
            page.goto(link)
            assert "Nothing is stored here yet" in words(page)
            for path in ("/namespaces", *(f"/namespaces/default{tab}" for tab in TABS)):
                assert page.goto(url + path).status == 200 and page.locator(".empty").count() == 1

            with kvgraft.connect() as registry:
                put(registry, range(8), "docs:first")
                sql(
                    registry,
                    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2100) "
                    "INSERT INTO tags SELECT namespace, name, 'file-' || i, fingerprint, artifact, 1, "
                    "signer, envelope FROM tags, n",
                )
            page.goto(url + "/namespaces/default/tags?q=docs:file-210")
            assert page.locator("tbody th a").all_inner_texts() == ["docs:file-210", "docs:file-2100"]
            page.goto(url + "/namespaces/default/tags?q=irst")
            page.get_by_role("link", name="Search inside every tag").click()
            assert page.locator("tbody th").all_inner_texts() == ["docs:first"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    cli("web", "--listen", "0.0.0.0:0").refused(2, "beyond loopback")
    cli("web", Path("nowhere")).refused(3, "no registry")
    cli("serve", "--web", "0.0.0.0:0").refused(2, "TLS")


def test_without_tokens_it_answers_only_to_a_loopback_name(serve):
    url = serve("--no-auth", "--web", "127.0.0.1:0").facts["web"]
    hosts = ("127.0.0.1", "localhost:1", "rebound.invalid")
    assert [urllib3.request("GET", url, headers={"Host": host}).status for host in hosts] == [200, 200, 403]
