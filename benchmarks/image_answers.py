"""Sluice's greedy answers about pictures, beside those of transformers in fp32.

    python -P benchmarks/image_answers.py MODEL PICTURE... [--processor JSON] [--tokens N]

It needs torch, transformers and Pillow. `--processor` is given to both sides' image processors, as
--mm-processor-kwargs is. transformers scores Sluice's tokens in one pass: its own greedy answer is
the same if each of them is its likeliest.
"""

import argparse
import base64
import json
import sys
import time
from pathlib import Path

import torch

from sluice import LLM, SamplingParams

QUESTION = {"type": "text", "text": "Describe this picture in one sentence."}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ask(llm: LLM, picture: Path, tokens: int) -> tuple[list[int], list[int], list[float]]:
    """Return the prompt's ids, the answer's, and its logprobs."""
    url = "data:;base64," + base64.b64encode(picture.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
    params, began = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0), time.monotonic()
    [result] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    prompt, answer = result.prompt_token_ids, result.outputs[0]
    print(f"{picture.name}, {len(prompt)} tokens, {time.monotonic() - began:.1f} s:{answer.text}")
    pairs = zip(answer.token_ids, answer.logprobs, strict=True)
    return prompt, answer.token_ids, [listed[token].logprob for token, listed in pairs]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--processor", type=json.loads, default={})
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()
    settings = {"max_model_len": 4096, "num_device_blocks": 1024, "swap_space": 0}
    with LLM(args.model, mm_processor_kwargs=args.processor, **settings) as llm:
        answers = [ask(llm, picture, args.tokens) for picture in args.pictures]

    from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor
    from transformers.image_utils import load_image

    torch.backends.cudnn.allow_tf32 = False
    processor = AutoProcessor.from_pretrained(args.model)
    processor.image_processor = AutoImageProcessor.from_pretrained(
        args.model, backend="pil", **args.processor
    )
    options = {"dtype": torch.float32, "device_map": DEVICE, "use_kernels": False}
    model = AutoModelForImageTextToText.from_pretrained(args.model, **options)
    chat = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text, agree = processor.apply_chat_template(chat, add_generation_prompt=True), True
    for picture, (prompt, answer, ours) in zip(args.pictures, answers, strict=True):
        images = [load_image(str(picture))]
        inputs = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == prompt, "the prompts differ"
        inputs["input_ids"] = torch.tensor([prompt + answer[:-1]])
        del inputs["attention_mask"]
        if (kinds := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(answer) - 1))
        logits = model(**inputs.to(DEVICE), logits_to_keep=len(answer)).logits[0].cpu()
        theirs = logits.log_softmax(-1).gather(1, torch.tensor(answer)[:, None])[:, 0]
        same = (logits.argmax(-1) == torch.tensor(answer)).sum().item()
        error = (theirs - torch.tensor(ours)).abs().max()
        print(f"{picture.name}: {same} of {len(answer)} tokens agree; logprobs within {error:.1e}")
        agree &= same == len(answer)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
