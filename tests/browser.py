"""The console in headless Chromium."""

import contextlib
import os
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support import need_program

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def running_browser():
    program = shutil.which("google-chrome") or need_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextlib.contextmanager
def console_page(browser, url, width=1360, **options):
    """Open the console's page.

    Fails if the page throws, breaks its content policy, or asks another origin for anything.
    """
    with browser.new_context(viewport={"width": width, "height": 850}, **options) as context:
        page, problems, asked = context.new_page(), [], []
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{url}/console")
        yield page
    assert not problems
    assert all(one.removeprefix("blob:").startswith(f"{url}/") for one in asked), asked


def say(page, text):
    """Send a message, and return the reply's element."""
    count = page.locator(".assistant").count()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").nth(count)


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Use key").click()


def screenshot(page, name):
    """Save a picture of the page, if SCREENSHOTS names a folder."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
