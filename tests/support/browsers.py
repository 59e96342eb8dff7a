"""A real browser, which reaches nothing but loopback."""

import shutil
from contextlib import contextmanager

from tests.support.servers import unavailable

_DISABLED_FEATURES = [
    # Each window would load its address bar's pages and a spare process, which no test sees.
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxFullPopup",
    "WebUIOmniboxPopup",
    # This list replaces Playwright's own, so it repeats those that keep a browser steady and quiet.
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsFirstBalancedModeAutoEnable",
    "HttpsUpgrades",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PaintHolding",
    "PreconnectToSearch",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or unavailable("Chromium is not installed")
    )
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags.append(f"--disable-features={','.join(_DISABLED_FEATURES)}")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def visitor(browser, **options):
    """A page in a profile of its own. It fails on a dialog, a script's error or a breach of the policy."""
    context, trouble = browser.new_context(ignore_https_errors=True, **options), []
    page = context.new_page()
    page.set_default_timeout(20_000)
    page.on("dialog", trouble.append)
    page.on("pageerror", trouble.append)
    harmless = ("Failed to load resource", "[DOM] Input elements should have autocomplete")
    page.on("console", lambda said: said.text.startswith(harmless) or trouble.append(said.text))
    yield page
    context.close()
    assert not trouble, trouble
