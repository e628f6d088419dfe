"""The console, in headless Chromium, on a real server whose model and names are all markup."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import console_page, say, screenshot, sign_in
from tests.observed.support import ADMIN_KEY, MARKUP, MODEL_NAME
from tests.rig.mesh import P
from tests.support import wait_for

TOO_WIDE = """[...document.querySelectorAll("html, .card, figure, dialog")]
    .filter((box) => box.scrollWidth > box.clientWidth || box.clientWidth > 360)
    .map((box) => box.id || box.textContent)"""


@pytest.fixture
def page(browser, observed):
    # The policy would hide a page that does turn text into markup, so it is left out here.
    with console_page(browser, observed.url, bypass_csp=True) as page:
        sign_in(page, ADMIN_KEY)
        expect(page.locator("#gate")).to_have_text("open")
        yield page


def test_it_shows_no_replica_and_takes_no_order_without_the_admin_key(browser, observed):
    with console_page(browser, observed.url) as page:
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.get_by_role("alert")).to_contain_text("Enter the admin key")
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("The key was refused")
        expect(page.locator("#requests")).to_have_text("Needs the admin key.")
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
    page.get_by_label("Kind of event").select_option("Admin operations")
    expect(page.locator("#events tr").first).to_contain_text("<script>window.ran=1")
    observed.generate(P, 1, request_id=MARKUP)
    page.get_by_label("Id or request id").fill(MARKUP)
    page.get_by_role("button", name=MARKUP).click()
    expect(page.locator("#facts")).to_contain_text(MARKUP)
    assert (
        page.locator(":is(main, dialog) :is(img, script), #model *, td b, .message b").count() == 0
    )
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


def test_an_operation_from_elsewhere_leaves_no_stale_message(page, observed):
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#outcome")).to_have_text("Paused.")
    observed.do("resume")
    expect(page.locator("#outcome")).to_be_empty()
    expect(page.get_by_role("button", name="Pause")).to_be_enabled()


def test_a_sleeping_server_can_be_woken(page, observed):
    expect(page.get_by_role("button", name="Wake")).to_be_hidden()
    observed.do("sleep")
    expect(page.locator("#state")).to_have_text("Asleep")
    page.get_by_role("button", name="Wake").click()
    expect(page.locator("#state")).to_have_text("Serving")
    assert len(observed.generate(P, 2).tokens) == 2


def test_a_refusal_gives_its_cause_and_the_message_back(page):
    say(page, "word " * 3000)
    expect(page.locator("#unsent")).to_contain_text("context length is 1024")
    expect(page.get_by_label("Message")).to_have_value("word " * 3000)
    expect(page.locator(".message")).to_have_count(0)


def test_a_phone_shows_all_of_it_without_scrolling_sideways(browser, observed):
    observed.generate(P, 1, request_id="x" * 200)
    with console_page(browser, observed.url, 360, is_mobile=True, has_touch=True) as page:
        sign_in(page, ADMIN_KEY)
        expect(say(page, "Hello").locator("footer")).to_contain_text("6 tokens")
        expect(page.locator("#usage")).to_contain_text("admin-key")
        screenshot(page, "phone")
        page.get_by_role("button", name="x" * 60).tap()
        expect(page.locator("#timeline")).to_contain_text("computing the prompt")
        screenshot(page, "phone-timeline")
        assert page.evaluate(TOO_WIDE) == []
        page.get_by_role("button", name="Close").tap()
        expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_keyboard_alone_works_every_part(browser, observed):
    def tab_to(target):
        expect(target).to_be_enabled()
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("target => target === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {target}")

    observed.generate(P, 1, request_id="by-keyboard")
    with console_page(browser, observed.url) as page:
        tab_to(page.get_by_label("Admin key"))
        page.keyboard.type(f"{ADMIN_KEY}\n")
        tab_to(page.locator("#pause"))
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Resume")).to_be_focused()
        tab_to(page.get_by_label("Message"))
        page.keyboard.type("Hello\n")
        expect(page.locator(".assistant")).to_contain_text("paused")
        page.keyboard.press("Escape")
        expect(page.locator("#unsent")).to_contain_text("Stopped")
        tab_to(page.get_by_role("button", name="Resume"))
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("Serving")

        tab_to(row := page.get_by_role("button", name="by-keyboard"))
        observed.generate(P, 1)
        with page.expect_response("**/metrics"):  # a refresh, which must leave the focus alone
            page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("by-keyboard")
        page.keyboard.press("Escape")
        expect(row).to_be_focused()


def test_the_plots_follow_the_load(page, observed):
    def legend(figure):
        observed.generate(P, 8)
        values = page.locator(f"#{figure} figcaption b").all_text_contents()
        return len(values) == 2 and all(re.search("[1-9]", value) for value in values)

    for figure in ("throughput", "first-token", "between-tokens", "tiers"):
        wait_for(lambda figure=figure: legend(figure), f"figures in {figure}", 60)
        assert page.locator(f"#{figure} path").first.get_attribute("d").startswith("M")


@pytest.mark.parametrize("key", [ADMIN_KEY, None])
def test_a_reload_keeps_the_plots(browser, observed, key):
    def points():
        return (page.locator("#tiers path").first.get_attribute("d") or "").count("h0")

    with console_page(browser, observed.url) as page:
        if key:
            sign_in(page, key)
        wait_for(lambda: points() >= 4, "four points", 60)
        page.reload()
        assert points() >= 4  # at the first drawing
