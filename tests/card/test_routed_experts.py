"""Every family's routed experts on a card, from CUDA graphs, against transformers' in fp32."""

import numpy as np
import pytest

from sluice.shared.protocol.messages import ChoiceParams
from tests.replay import PROMPT, ROUTES, assert_as_transformers, experts_of
from tests.services.worker.driver import Driver, start_worker, tokens_of


@pytest.mark.parametrize("name", list(ROUTES)[1:])
def test_routed_experts_are_transformers_also_from_the_cache(runtime, tiny_model, name):
    if runtime.device.kind != "cuda":
        pytest.skip("it takes minutes in Triton's interpreter")
    worker = start_worker(runtime, tiny_model(name), True, enable_return_routed_experts=True)
    driver, params = Driver(worker), ChoiceParams(12, routed_from=0)
    first, again = (driver.run_one(PROMPT, params) for _ in range(2))
    assert_as_transformers(name, tokens_of(first), experts_of(worker, first))
    assert again[0].cached_tokens == 80
    np.testing.assert_array_equal(experts_of(worker, again), experts_of(worker, first))
