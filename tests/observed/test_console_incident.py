"""An operator opens the console after an incident, and finds out from it alone what happened."""

import contextlib
import os
import re
import signal
import time
from datetime import datetime

from playwright.sync_api import expect

from tests.browser import console_page, screenshot, sign_in
from tests.mesh.tenants.support import sluice_keys
from tests.rig.client import Client
from tests.rig.mesh import P, variables
from tests.server import serving
from tests.support import running_redis, wait_for

ADMIN_KEY = "admin"


def test_why_a_request_was_slow_what_died_and_what_each_key_used(browser, markup_model, tmp_path):
    socket, data = tmp_path / "redis.sock", tmp_path / "data"
    settings = variables(admin_key=ADMIN_KEY, replicas=2, swap_space=0, data_dir=data)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as redis:
        url = redis.enter_context(running_redis(socket))
        server = stack.enter_context(serving(markup_model, "--redis-url", url, env=settings))
        admin = Client(server.url, ADMIN_KEY)
        alice, bob = (
            Client(server.url, sluice_keys("create", name, "--data-dir", data).stdout.split()[-1])
            for name in ("alice", "bob")
        )

        def ready():
            return [replica for replica in admin.status()["replicas"] if replica["ready"]]

        wait_for(lambda: len(ready()) == 2, "both replicas", 120)
        for _ in range(3):
            alice.generate(P, 5)
        admin.do("pause")
        held = bob.start(P[-50:], 7, request_id="held")
        time.sleep(4)
        admin.do("resume")
        held.result()
        [worker] = [replica["pids"]["worker"] for replica in ready() if replica["id"] == "1"]
        killed = time.time()
        os.kill(worker, signal.SIGKILL)
        wait_for(lambda: len(ready()) == 1, "the death")
        noticed = time.time()

        page = stack.enter_context(console_page(browser, server.url, locale="en-GB"))
        sign_in(page, ADMIN_KEY)

        page.get_by_label("Duration").select_option("Over 1 s")
        expect(page.locator("#requests tr", has_text="held")).to_contain_text(
            re.compile("bob.*paused")
        )
        page.get_by_role("button", name="held").click()
        expect(page.locator("#facts")).to_contain_text(re.compile(r"Most time inpaused, \d+%"))
        expect(page.locator("#timeline")).to_contain_text("an admin has paused generation")
        screenshot(page, "timeline")
        page.get_by_role("button", name="Close").click()
        expect(page.locator("#throughput rect.warn")).to_be_visible()  # from before the page opened
        expect(page.locator("#shading")).to_contain_text("Paused, last at")

        death = page.locator("#events tr", has=page.get_by_role("cell", name="death", exact=True))
        expect(death).to_contain_text(re.compile(f"death1.*worker.*{worker}.*SIGKILL"))
        day, _, clock = death.locator("td").first.text_content().rpartition(", ")
        day = day or datetime.now().strftime("%d/%m/%Y")
        when = datetime.strptime(f"{day} {clock}", "%d/%m/%Y %H:%M:%S").timestamp()
        assert killed - 1 <= when <= noticed + 5
        expect(page.locator("#events")).to_contain_text("restart1")

        for key, used in (("alice", ["3", "600", "384", "15"]), ("bob", ["1", "50", "0", "7"])):
            cells = page.locator("#usage tr", has_text=key).locator("td")
            expect(cells).to_have_text([re.compile(r"\d{4}-"), key, *used])
        page.get_by_label("Duration").select_option("Any duration")
        screenshot(page, "incident")

        redis.close()
        expect(page.locator("#state")).to_have_text("Redis is down")
        expect(page.locator("#events")).to_contain_text("redis down")
        screenshot(page, "redis-down")
        redis.enter_context(running_redis(socket))
        expect(page.locator("#state")).to_have_text("Serving", timeout=120_000)

        server.process.terminate()
        server.process.wait(60)
        expect(page.locator("#state")).to_have_text("Shut down")
        expect(death).to_be_visible()
