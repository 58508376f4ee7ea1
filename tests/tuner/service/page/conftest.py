"""A real browser. If there is none the tests fail: they are never skipped."""

import shutil
import subprocess

import pytest

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


def installed_chromium():
    """As scripts/test looks for it. None stands for Playwright's own."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    return next(
        (p for p in found if not subprocess.run([p, "--version"], capture_output=True).returncode), None
    )


@pytest.fixture(scope="module")  # No longer: Playwright keeps an event loop running in this thread.
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=installed_chromium(), args=QUIET)
        yield launched
        launched.close()


@pytest.fixture
def tab(browser):
    """A page that lists its `requests`, and its `errors`, of which a test must leave none."""
    page = browser.new_page(viewport={"width": 1200, "height": 600})
    page.set_default_timeout(60_000)
    page.requests, page.errors = [], []
    page.on("request", lambda request: page.requests.append(request.url))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("console", lambda said: said.type in ("error", "warning") and page.errors.append(said.text))
    yield page
    page.close()
    assert page.errors == []


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect
