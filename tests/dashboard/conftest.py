"""A real Chromium, which can reach nothing but the test's own server."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import find_program

TIMEOUT_MILLISECONDS = 120_000
OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# A software GPU and the browser's own WebUI pages would double the CPU time of each context.
LEAN_ARGUMENTS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton,"
    "PreloadTopChromeWebUI,SpareRendererForSitePerProcess",
]

expect.set_options(timeout=TIMEOUT_MILLISECONDS)


# Playwright keeps an event loop running, which would break `asyncio.run` in other modules.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        executable = find_program("chromium")
        yield playwright.chromium.launch(
            executable_path=executable, args=OFFLINE_ARGUMENTS + LEAN_ARGUMENTS
        )


@pytest.fixture
def anonymous_page(browser, server):
    """A page that is not signed in. Script errors and external requests fail its test."""
    errors = []

    def check_request(request):
        if not request.url.removeprefix("blob:").startswith(f"{server.url}/"):
            errors.append(request.url)

    with browser.new_context(base_url=server.url, reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page = context.new_page()
        page.on("request", check_request)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield page
    assert not errors


@pytest.fixture
def open_page(anonymous_page):
    """A function that signs in to an API client's workspace, and opens a dashboard path."""

    def sign_in_and_open(api, path=""):
        anonymous_page.goto(api.json("POST", "/v1/sign-in-links")["path"])
        expect(anonymous_page.get_by_text("Recent runs")).to_be_visible()
        if path:
            anonymous_page.goto(f"/#/{path}")
        return anonymous_page

    return sign_in_and_open


@pytest.fixture
def page(open_page, api):
    """The start page, signed in to the workspace of `api`."""
    return open_page(api)
