"""What FP8 does to a trained model's logprobs. It runs on the CPU too, which rounds as a card does.

    python -m benchmarks.fp8_error MODEL

The plain server samples replies, and then each server scores the same tokens.
"""

import statistics
import sys

from tests.server import Server, serving

QUESTIONS = [
    "Explain how a canal lock works.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
    "What are the causes of inflation?",
    "Give me a recipe for lentil soup.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Compare cats and dogs as pets.",
    "Write a letter that asks a landlord to mend the heating.",
]
VARIANTS = [["--quantization", "fp8"], ["--kv-cache-dtype", "fp8"]]
SMALL = ["--max-model-len", "512", "--num-device-blocks", "256", "--swap-space", "0"]

Reply = tuple[list[int], list[int]]  # the prompt and the output


def sample(server: Server, model: str, question: str) -> Reply:
    reply = server.client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_tokens=128,
        temperature=0.8,
        seed=0,
        extra_body={"return_token_ids": True},
    )
    return reply.prompt_token_ids, reply.choices[0].token_ids


def score(server: Server, model: str, replies: list[Reply]) -> list[float]:
    prompts = [prompt + output for prompt, output in replies]
    scored = server.client.completions.create(
        model=model, prompt=prompts, max_tokens=0, echo=True, logprobs=0
    )
    return [
        logprob
        for choice, (prompt, _) in zip(scored.choices, replies, strict=True)
        for logprob in choice.logprobs.token_logprobs[len(prompt) :]
    ]


def main(model: str) -> None:
    with serving(model, *SMALL) as server:
        replies = [sample(server, model, question) for question in QUESTIONS]
        exact = score(server, model, replies)
    lines = [f"{len(exact)} tokens, of mean logprob {statistics.mean(exact):.3f}"]
    for flags in [*VARIANTS, VARIANTS[0] + VARIANTS[1]]:
        with serving(model, *SMALL, *flags) as server:
            rounded = score(server, model, replies)
        errors = [abs(a - b) for a, b in zip(exact, rounded, strict=True)]
        lines.append(
            f"{' '.join(flags)}: mean error {statistics.mean(errors):.3f}, largest "
            f"{max(errors):.2f}; mean logprob {statistics.mean(rounded):.3f}"
        )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
