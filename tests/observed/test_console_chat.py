"""The console's chat box, on a server whose steps a test can slow down."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import console_page, say, screenshot
from tests.rig.mesh import P


@pytest.fixture
def sent():
    """The conversations that the page has sent."""
    return []


@pytest.fixture
def page(browser, rig, sent):
    """A message is a number, which is the length of its reply."""

    def with_length(route):
        body = route.request.post_data_json
        sent.append([(message["role"], message["content"]) for message in body["messages"]])
        route.continue_(post_data=body | {"max_tokens": int(sent[-1][-1][1]), "ignore_eos": True})

    with console_page(browser, rig.url) as page:
        page.route("**/chat/completions", with_length)
        yield page


def shown(page):
    texts = page.locator(".user, .assistant .text").all_text_contents()
    return list(zip(["user", "assistant"] * len(texts), texts, strict=False))


def test_a_reply_says_why_it_ended(page, rig):
    expect(say(page, "3").locator("footer")).to_contain_text("It ended at its length limit.")
    rig.set_faults(step=0.2)
    answer = say(page, "900")
    expect(answer.locator(".text")).not_to_be_empty()
    rig.do("abort")
    expect(answer.locator("footer")).to_contain_text("An admin aborted it.")
    answer.get_by_role("button", name="Timeline").click()
    expect(page.locator("#facts")).to_contain_text("aborted by an admin")


def test_a_message_says_why_it_waits(page, rig):
    rig.do("pause")
    footer = say(page, "2").locator("footer")
    expect(footer).to_have_text("It is waiting: an admin has paused generation.")
    screenshot(page, "paused")
    rig.do("resume")
    expect(footer).to_contain_text("2 tokens")

    rig.set_faults(step=1)
    crowd = rig.start(P[:2], 900, n=16).wait_for_tokens(16)  # which takes every row
    footer = say(page, "2").locator("footer")
    expect(footer).to_have_text("It is waiting in the queue, behind other requests.")
    rig.set_faults()
    rig.do("abort", request_ids=[crowd.id])
    expect(footer).to_contain_text("2 tokens")


def test_what_is_shown_is_what_is_sent_after_a_stop_and_a_reload(page, rig, sent):
    expect(say(page, "3").locator("footer")).to_contain_text("3 tokens")
    rig.do("pause")
    expect(say(page, "4")).to_contain_text("paused")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#unsent")).to_have_text("Stopped. The message is not in the conversation.")
    expect(page.get_by_label("Message")).to_have_value("4")
    expect(page.locator("#replicas")).to_contain_text("ready00")  # none runs, and none waits
    rig.do("resume")

    rig.set_faults(step=0.2)
    expect(say(page, "900").locator(".text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant").last).to_contain_text("Stopped.")
    expect(say(page, "901").locator(".text")).not_to_be_empty()
    page.get_by_label("Message").fill("a draft")
    page.reload()
    rig.set_faults()
    expect(page.get_by_label("Message")).to_have_value("a draft")
    expect(page.locator(".user")).to_have_text(["3", "900", "901"])
    expect(page.locator(".assistant").last.locator(".problem")).to_have_text(re.compile("reloaded"))
    expect(say(page, "2").locator("footer")).to_contain_text("2 tokens")
    assert sent[-1] == shown(page)[:-1]

    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#state")).to_have_text("Serving")
    assert shown(page) == []
