"""The dashboard's tests run in a real Chromium. They leave their screenshots in target/screenshots."""

import pytest
from cluster import Cluster, program, until
from pages import POLICY
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
# Shortens the pause between refreshes, which is most of what a test waits for.
HURRY = "{ const later = setTimeout; setTimeout = (act, ms) => later(act, ms === 1000 ? 200 : ms); }"
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium-browser", "google-chrome"))


@pytest.fixture
def visit(browser):
    """Opens a link in a new browser profile, or in a tab `beside` a page.

    A script error, or a request to an origin that is not the link's or `also`, fails the test.
    """
    faults, contexts = [], []

    def visit(link, beside=None, hurry=True, also=(), **options):
        if not beside:
            contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}, **options))
        page, origins = (beside.context if beside else contexts[-1]).new_page(), (link.split("#")[0], *also)
        page.set_default_timeout(PATIENCE_MS)
        if hurry:
            page.add_init_script(HURRY)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.text.startswith("Failed to load") or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origins) or faults.append(request.url))
        page.goto(link)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def cluster():
    with Cluster("--simulate", "nodes=2,gpus=4", policy=POLICY) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def hasty():
    """A shared cluster that soon archives a job, and soon calls a node silent."""
    with Cluster("--simulate", "nodes=2,gpus=4") as cluster:
        cluster.restart_with("coordinator", "archive_after = '1s'\nsilent_after = '3s'")
        until(lambda: cluster.attempt("jobs").returncode == 0, "the new coordinator")
        yield cluster
