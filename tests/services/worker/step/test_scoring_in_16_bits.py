"""Scoring gives the logprobs of the draws where the model's type is narrower than its residual."""

from sluice.services.worker.backends.cuda import TritonBackend
from sluice.shared.protocol.messages import ChoiceParams
from tests.interpreter import product_in_order
from tests.services.worker.driver import generate, logprobs_of, start_worker, tokens_of
from tests.tiny_models import PROMPTS


def test_scoring_gives_the_logprobs_of_the_draws(triton_runtime, tiny_model, monkeypatch):
    if triton_runtime.device.kind != "cuda":  # the interpreter has no bf16
        monkeypatch.setattr(TritonBackend, "choose_dtype", lambda *_: "float16")
        builder = "triton.runtime.interpreter.InterpreterBuilder"
        monkeypatch.setattr(f"{builder}.create_dot", product_in_order)
    limits = {"max_num_batched_tokens": 32, "max_num_seqs": 1}
    worker = start_worker(triton_runtime, tiny_model("qwen3"), True, dtype="bfloat16", **limits)
    [drawn] = generate(worker, [PROMPTS[0]], ChoiceParams(2, temperature=0.8, seed=7))
    text = PROMPTS[0] + tokens_of(drawn)
    [scored] = generate(worker, [text], ChoiceParams(1, prompt_logprobs=0))
    assert scored[0].prompt_scores.logprobs[-2:] == logprobs_of(drawn)
