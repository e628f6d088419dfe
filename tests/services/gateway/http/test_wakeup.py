import asyncio

from sluice.services.gateway.http.wakeup import Wakeup


def test_it_holds_its_waiter_only_while_it_is_clear():
    async def check():
        wakeup = Wakeup()
        waiting = wakeup.wait()
        assert not waiting.done()
        wakeup.set()
        wakeup.set()
        assert waiting.done() and wakeup.wait().done()
        wakeup.clear()
        assert not wakeup.is_set and not wakeup.wait().done()

    asyncio.run(check())


def test_it_can_be_set_after_its_waiter_was_cancelled():
    async def check():
        wakeup = Wakeup()
        wakeup.wait().cancel()
        wakeup.set()
        assert wakeup.wait().result() is None

    asyncio.run(check())
