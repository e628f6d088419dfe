"""Requests with adapters, on a real worker under the real scheduler."""

from sluice.shared.protocol.attachments import Attachment
from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import Driver, logprobs_of, tokens_of

LORA = {"enable_lora": True, "max_loras": 3, "num_device_blocks": 160}


def stage(worker, folder):
    return worker.lifecycle.adapters.copies.stage(str(folder))


def run(worker, requests, tokens=4, scored=True):
    """Run (digest or None, prompt) together. Return each one's output, and all its logprobs."""
    driver, params = Driver(worker), ChoiceParams(tokens, prompt_logprobs=0 if scored else None)
    outputs = [
        driver.submit(prompt, params, attachments=(Attachment("adapter", own),) if own else ())
        for own, prompt in requests
    ]
    driver.run()
    assert not any(deltas[-1].error for deltas in outputs), [one[-1].error for one in outputs]
    return [
        (tokens_of(one), (one[0].prompt_scores.logprobs if scored else []) + logprobs_of(one))
        for one in outputs
    ]
