"""Helpers for driving the dashboard with Playwright."""

import pandas as pd
import pytest
from playwright.sync_api import expect

PHONE_VIEWPORT = {"width": 390, "height": 844}
SCRIPT_NAME = "<script>"
IMAGE_NAME = "<img src=x onerror='alert(1)'>"


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_field(page, label):
    return page.get_by_label(label, exact=True).locator("visible=true")


def get_table(page, label):
    return page.get_by_role("group", name=label, exact=True)


def open_section(page, summary):
    page.locator("details:not([open]) > summary", has_text=summary).click()


def upload_file(page, content, name="table.csv"):
    """Upload a DataFrame, text or a path through the start page's file chooser."""
    content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
    if isinstance(content, str):
        content = {"name": name, "mimeType": "text/csv", "buffer": content.encode()}
    with page.expect_file_chooser() as chooser:
        get_button(page, "Choose a file").click()
    chooser.value.set_files(content)


def submit_setup(page, max_steps, button_name="Train"):
    """Submit the form, and return the run or comparison that the server created."""
    open_section(page, "Name and budget")
    get_field(page, "Max steps").fill(str(max_steps))
    with page.expect_response(lambda response: response.status == 202) as response:
        get_button(page, button_name).click()
    return response.value.json()


def download_file(page, button_name):
    with page.expect_download() as download:
        get_button(page, button_name).click()
    return download.value.path().read_bytes()


def copy_text(page, button_name):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button = get_button(page, button_name).element_handle()
    button.click()
    page.wait_for_function("button => button.textContent === 'Copied'", arg=button)
    return page.evaluate("navigator.clipboard.readText()")


def skip_plots(page):
    """Answer plot requests with an empty image, in tests that do not look at them."""
    image = '<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'
    page.route("**/plots/*", lambda route: route.fulfill(content_type="image/svg+xml", body=image))


def expect_plots(page, count):
    expect(page.locator(".plot img")).to_have_count(count)
    expect(page.get_by_role("alert")).to_have_count(0)


def assert_fits_viewport(page, scrollable=None):
    """Assert that neither the page nor the `scrollable` locator scrolls horizontally."""
    for locator in filter(None, (page.locator("html"), scrollable)):
        assert locator.evaluate("element => element.scrollWidth <= element.clientWidth")


def press_until_focused(page, target, key="Tab"):
    expect(target).to_be_visible()
    for _ in range(40):
        page.keyboard.press(key)
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"{key} never reaches {target}")
