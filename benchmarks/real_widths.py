"""The error of sampled logprobs from transformers' fp32, at a published model's real widths.

    python -m benchmarks.real_widths NAME [--layers N] [--vocab N] [--small] [SERVE_FLAG=VALUE...]

NAME is a shape of `benchmarks.shapes`. The model is cut in depth, and gets transformers' random
weights in bf16. It prints Sluice's error beside that of transformers' own bf16, on the same tokens.
`--vocab` cuts the vocabulary, to save memory. `--small` also cuts the experts and the prompts, so
that a CPU will do.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.shapes import shape_of
from sluice import LLM, SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cut_config(name: str, layers: int, vocab: int | None, small: bool) -> dict:
    keys = shape_of(name, layers)
    if small:
        keys |= {key: 8 for key in ("num_experts", "num_local_experts") if key in keys}
    if vocab:
        keys |= {"vocab_size": vocab}
    untied = {"tie_word_embeddings": False}  # a random tied model is sure of its last token
    return keys | {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2} | untied


def write_model(keys: dict, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()  # the server needs the room
    words = {f"w{n}": n for n in range(keys["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def sampled(
    folder: Path, prompts: list[list[int]], count: int, settings: dict
) -> tuple[list, list]:
    """Return the tokens that Sluice draws after each prompt, and their logprobs."""
    params = [
        SamplingParams(seed=seed, max_tokens=count, logprobs=0, ignore_eos=True)
        for seed in range(len(prompts))
    ]
    with LLM(folder, **settings) as llm:
        outputs = [one.outputs[0] for one in llm.generate(prompts, params, use_tqdm=False)]
    pairs = (pair for one in outputs for pair in zip(one.token_ids, one.logprobs, strict=True))
    return [one.token_ids for one in outputs], [listed[token].logprob for token, listed in pairs]


@torch.no_grad()
def scored(folder: Path, dtype: torch.dtype, texts: list[list[int]], count: int) -> torch.Tensor:
    """Return transformers' logprobs of each text's last tokens."""
    from transformers import AutoModelForCausalLM

    torch.backends.cudnn.allow_tf32 = False  # or a convolution in fp32 keeps only 10 bits
    options = {"use_kernels": False}  # none from the hub
    options |= {"experts_implementation": "eager"} if dtype == torch.float32 else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=DEVICE, **options)
    logprobs = []
    for ids in torch.tensor(texts, device=DEVICE):
        logits = model(ids[None, :-1], logits_to_keep=count).logits[0].float()
        logprobs.append(logits.log_softmax(-1).gather(1, ids[-count:, None]).cpu())
    return torch.cat(logprobs)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--vocab", type=int)
    parser.add_argument("--small", action="store_true")
    args, flags = parser.parse_known_args()
    keys = cut_config(
        args.name, args.layers, args.vocab or (4096 if args.small else None), args.small
    )
    rows, length, count = (2, 24, 8) if args.small else (8, 1100, 256)  # 1100 passes most windows
    dice = torch.Generator().manual_seed(0)
    prompts = torch.randint(3, keys["vocab_size"], (rows, length), generator=dice).tolist()
    settings = {"max_model_len": 2048, "max_num_seqs": 8, "num_device_blocks": 768 * rows}
    settings |= {"swap_space": 0} | dict(flag.split("=", 1) for flag in flags)
    with tempfile.TemporaryDirectory() as name:
        write_model(keys, folder := Path(name))
        outputs, logprobs = sampled(folder, prompts, count, settings)
        texts = [[*prompt, *output] for prompt, output in zip(prompts, outputs, strict=True)]
        right, theirs = (scored(folder, t, texts, count) for t in (torch.float32, torch.bfloat16))
    ours = torch.tensor(logprobs)
    for who, logprobs in (("Sluice", ours), ("transformers' bf16", theirs)):
        errors = (logprobs - right).abs()
        print(f"{args.name}, {who}: mean {errors.mean():.2g}, largest {errors.max():.2g}")
    print(f"{args.name}, ratio: {(ours - right).abs().mean() / (theirs - right).abs().mean():.2f}")


if __name__ == "__main__":
    main()
