"""Write vision/NAME.json for each tiny model of vision_models.py, and vision/layouts.json.

The first kind has the tensors that transformers saves, the prompt that its processor makes of the
chat, and what the model computes from that in fp32. The second has the sizes to which the published
processors resize pictures. Run it as make_families.py says, with Pillow too:

    python -P tests/data/make_vision.py [NAME...]
"""

import json
import sys
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

sys.path.append(str(Path(__file__).parents[2]))
from tests.tiny_models import OUTPUT_TOKENS
from tests.vision_models import (
    GOLDENS,
    IMAGE,
    PARTS,
    VISION_MODELS,
    draw_vision_tensors,
    write_vision_model,
)

METHOD = f"transformers {transformers.__version__}, fp32, greedy, EOS ignored"


def inputs_of(name, folder):
    """Return the prompt's ids, and the model's other arguments."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in PARTS
    ]
    template = (folder / "chat_template.jinja").read_text()
    chat = [{"role": "user", "content": content}]
    text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    images = [Image.fromarray(part) for part in PARTS if not isinstance(part, str)]
    keys = deepcopy(VISION_MODELS[name][1])
    if name == "smolvlm":
        own = idefics3.Idefics3ImageProcessorPil(**keys)
        processor = transformers.Idefics3Processor(own, tokenizer, image_seq_len=9)
        inputs = processor(text=text, images=images, return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]}
    # The whole processors of these two import torchvision, for films.
    if name == "gemma4_unified":  # and so does its image processor, whose patches are whole tokens
        keys |= {"patch_size": keys["patch_size"] * keys["pooling_kernel_size"]}
        keys["pooling_kernel_size"] = 1
    if name.startswith("gemma4"):
        inputs = dict(gemma4.Gemma4ImageProcessorPil(**keys)(images, return_tensors="pt"))
        counts = inputs.pop("num_soft_tokens_per_image")
        runs = [f"<open>{'<image>' * int(count)}<close>" for count in counts]
    else:
        inputs = dict(qwen.Qwen2VLImageProcessorPil(**keys)(images, return_tensors="pt"))
        runs = ["<image>" * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
    return tokenizer.encode(text.replace("<image>", "{}").format(*runs)), inputs


@torch.no_grad()
def golden_of(name, folder):
    auto, keys = transformers.AutoModelForImageTextToText, deepcopy(VISION_MODELS[name][0])
    blank = auto.from_config(transformers.AutoConfig.for_model(**keys))
    blank.save_pretrained(folder / "blank")
    saved = {key: [*v.shape] for key, v in load_file(folder / "blank/model.safetensors").items()}
    write_vision_model(name, folder, draw_vision_tensors(saved, 0))
    options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
    model, report = auto.from_pretrained(folder, **options)
    assert not any(report.values()), report

    prompt, inputs = inputs_of(name, folder)
    ids = torch.tensor([prompt])
    for _ in range(OUTPUT_TOKENS):
        kinds = {} if name == "smolvlm" else {"mm_token_type_ids": (ids == IMAGE).long()}
        if name == "gemma4_unified":  # left to itself, it attends both ways in full layers too
            states = model.get_input_embeddings()(ids)
            make_masks = partial(model.create_masks_for_generate, model.config, states)
            kinds["attention_mask"] = make_masks(None, None, None, **kinds)
        logprobs = model(input_ids=ids, **inputs, **kinds).logits[0].log_softmax(-1)
        best = logprobs[-1].topk(2)
        assert best.values[0] - best.values[1] > 1e-3 and best.indices[0] != IMAGE
        ids = torch.cat([ids, best.indices[None, :1]], 1)
    scores = [round(score, 4) for score in logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()]
    return {
        "method": METHOD,
        "saved": saved,
        "prompt": prompt,
        "prompt_logprobs": scores[:-OUTPUT_TOKENS],
        "output_ids": ids[0, -OUTPUT_TOKENS:].tolist(),
        "output_logprobs": scores[-OUTPUT_TOKENS:],
    }


def layouts():
    """List sizes, each with what it becomes for SmolVLM (in two steps), for Qwen and for Gemma."""
    rng = np.random.RandomState(0)
    sizes = [(1, 1), (3, 590), (6000, 31), (48, 48), (1080, 1920), (4032, 3024), (8000, 6000)]
    sizes += np.exp(rng.uniform(3.8, 8.8, (60, 2))).astype(int).tolist()
    smol = idefics3.Idefics3ImageProcessorPil()
    smol.resize = lambda image, size, resample: (size.height, size.width)
    rows = []
    for size in sizes:
        first = idefics3.get_resize_output_image_size(np.broadcast_to(0, size), 2048)
        second = smol.resize_for_vision_encoder(np.broadcast_to(0, first), 512)
        for_qwen = qwen.smart_resize(*size, 32, 2**16, 2**24)
        for_gemma = gemma4.get_aspect_ratio_preserving_size(*size, 16, 280 * 9, 3)
        rows.append([size, first, second, for_qwen, for_gemma])
    return {"method": METHOD, "sizes": rows}


for name in sys.argv[1:] or [*VISION_MODELS, "layouts"]:
    with tempfile.TemporaryDirectory() as folder:
        golden = layouts() if name == "layouts" else golden_of(name, Path(folder))
    (GOLDENS / f"{name}.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")
