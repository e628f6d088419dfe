"""The console, in headless Chromium, on a real server whose model and names are all markup."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import console_page, running_browser, say
from tests.observed.support import ADMIN_KEY, MARKUP, MODEL_NAME
from tests.rig.mesh import P
from tests.support import wait_for


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, observed):
    # The policy would hide a page that does turn text into markup, so it is left out here.
    with console_page(browser, observed.url, bypass_csp=True) as page:
        sign_in(page, ADMIN_KEY)
        expect(page.locator("#gate")).to_have_text("open")
        yield page


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Use key").click()


def test_it_shows_no_replica_and_takes_no_order_without_the_admin_key(browser, observed):
    with console_page(browser, observed.url) as page:
        sign_in(page, "wrong")
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.get_by_role("alert")).to_contain_text("Enter the admin key")
        expect(page.locator("#replicas")).to_have_text("Needs the admin key.")
        expect(page.get_by_role("button", name="Pause")).to_be_disabled()
        sign_in(page, ADMIN_KEY)
        expect(page.locator("#replicas")).to_contain_text("ready")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(say(page, "Hello").locator("footer")).to_contain_text("6 tokens")


def test_markup_in_output_names_and_errors_stays_text(page, observed):
    question = {"role": "user", "content": f"{MARKUP}7"}
    reply = observed.http.post("/v1/chat/completions", json={"messages": [question]}).json()
    expected = reply["choices"][0]["message"]["content"]
    assert MARKUP in expected
    answer = say(page, question["content"])
    expect(answer.locator("footer")).to_contain_text(re.compile(r"trace [0-9a-f]{32}"))
    assert answer.locator(".text").text_content() == expected
    expect(page.locator(".user")).to_have_text(question["content"])
    expect(page.locator("#model")).to_have_text(MODEL_NAME)

    assert observed.post("weights", model=f"/{MARKUP}").status_code == 400
    expect(page.locator("#operations tr").first).to_contain_text("<script>window.ran=1")
    assert page.locator("main img, main script, #model *, #messages b").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_buttons_pause_resume_and_clear(page, observed):
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#state")).to_have_text("Paused")
    assert observed.status()["paused"]
    answer = say(page, "Hello")
    expect(page.locator("#replicas")).to_contain_text(re.compile("ready01"))  # one is waiting
    page.get_by_role("button", name="Resume").click()
    expect(answer.locator("footer")).to_contain_text("6 tokens")

    epoch = observed.status()["epoch"]
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Clear cache").click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Clear cache").click()
    expect(page.locator("#outcome")).to_have_text("Cleared.")
    expect(page.locator("#epoch")).to_have_text(str(epoch + 1))
    expect(page.locator("#operations tr").first).to_contain_text("cleardone")

    observed.do("cache/clear", resume=False)
    expect(page.locator("#gate")).to_have_text("shut")
    page.get_by_role("button", name="Open the gate").click()
    expect(page.locator("#gate")).to_have_text("open")


def test_a_reply_can_be_stopped_and_a_refusal_gives_its_cause(page, observed):
    expect(say(page, "word " * 3000).locator(".problem")).to_contain_text("context length is 1024")
    observed.do("pause")
    answer = say(page, "Hello")
    expect(page.locator("#replicas")).to_contain_text("ready01")
    page.get_by_role("button", name="Stop").click()
    expect(answer).to_have_text("Stopped")
    expect(page.locator("#replicas")).not_to_contain_text("ready01")


def test_the_plots_follow_the_load(page, observed):
    def legend(figure):
        observed.generate(P, 8)
        values = page.locator(f"#{figure} figcaption b").all_text_contents()
        return len(values) == 2 and all(re.search("[1-9]", value) for value in values)

    for figure in ("throughput", "first-token", "between-tokens", "tiers"):
        wait_for(lambda figure=figure: legend(figure), f"figures in {figure}", 60)
        assert page.locator(f"#{figure} path").first.get_attribute("d").startswith("M")
