"""One caller's texts leave threads for the others."""

import asyncio
import threading

import pytest

from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.settings import Settings

SHORT, LONG = "a", "a" * 2**18


@pytest.fixture(scope="module")
def model(smollm2_folder):
    return ServedModel(Settings(model=str(smollm2_folder)))


@pytest.mark.parametrize(
    ("flood", "text", "caller"),
    [(LONG, SHORT, "one"), (LONG, LONG, "two"), (SHORT, SHORT, "two")],
    ids=["a short text of the same key", "a long text of another", "a short text of another"],
)
@pytest.mark.parametrize("leaves", [False, True])
def test_a_flood_of_texts_does_not_hold_up(model, monkeypatch, flood, text, caller, leaves):
    done = threading.Event()

    def encode(text, **_):
        if text[0] == "!":
            done.wait()
        return [5]

    monkeypatch.setattr(model.tokenizer, "encode", encode)

    async def send():
        tasks = []
        try:
            for _ in range(64):
                tasks.append(asyncio.create_task(model.prompts_of(["!" + flood], "", caller="one")))
                await asyncio.sleep(0)
                if leaves:
                    tasks[-1].cancel()
            return await asyncio.wait_for(model.prompts_of([text], "", caller=caller), 30)
        finally:
            done.set()
            await asyncio.gather(*tasks, return_exceptions=True)

    assert asyncio.run(send()) == [[5]]
