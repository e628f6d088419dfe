"""Chats with pictures, prepared by the gateway's code and run on a worker in this process."""

import asyncio
from typing import NamedTuple

from sluice.services.gateway.http.budgets import Budgets
from sluice.services.gateway.images.placement import attach, expand
from sluice.services.gateway.images.reader import PictureBudget
from sluice.services.gateway.inputs.openai_bodies import ChatBody
from sluice.services.gateway.text.chat_messages import image_urls
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import ChoiceParams
from sluice.shared.settings import Settings
from tests.services.worker.driver import Driver, logprobs_of, tokens_of
from tests.tiny_models import OUTPUT_TOKENS


class Prompt(NamedTuple):
    tokens: list
    attachments: tuple = ()
    contents: dict = {}  # noqa: RUF012

    def then(self, tokens):
        return self._replace(tokens=self.tokens + tokens)


def prompt_of(folder, messages):
    async def prepare():
        model = ServedModel(Settings(model=str(folder)))
        _, tokens = await model.chat_prompt(ChatBody(messages=messages), "")
        budget = PictureBudget("", "", Budgets().claim(""), "messages")
        pictures = await model.pictures.read(image_urls(messages), budget)
        place = pictures, model.pictures.vision.image_token_id, "messages"
        tokens = expand(tokens, *place)
        contents = {tile.digest: tile.data for picture in pictures for tile in picture.tiles}
        return Prompt(tokens, attach(tokens, *place), contents)

    return asyncio.run(prepare())


def submit(driver, prompt, tokens=OUTPUT_TOKENS, **params):
    driver.contents |= prompt.contents
    params = ChoiceParams(tokens, **params)
    return driver.submit(prompt.tokens, params, attachments=prompt.attachments)


def answer_of(deltas):
    return tokens_of(deltas), logprobs_of(deltas)


def answers(worker, prompts, tokens=OUTPUT_TOKENS):
    """Run prompts together, in a new incarnation unless `worker` is a Driver."""
    driver = worker if isinstance(worker, Driver) else Driver(worker)
    outputs = [submit(driver, prompt, tokens) for prompt in prompts]
    driver.run()
    return list(map(answer_of, outputs))
