"""Tiny checkpoints that see, with their processors, and the chat that their goldens answer.

tests/data/make_vision.py stores what transformers makes of that chat, from the same seeded weights.
"""

import base64
import io
import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.family_models import FAMILY_CONFIGS, GEMMA4, KEYS_AS_VALUES, QWEN3_5, draw_tensors
from tests.services.worker.byte_tokenizer import TOKEN_BYTES, write_byte_tokenizer
from tests.tiny_models import COMMON

GOLDENS = Path(__file__).parent / "data" / "vision"
MARKERS = ["<image>", "<open>", "<close>", "<fake_token_around_image>", "<end_of_utterance>"]
IMAGE, OPEN, CLOSE = range(len(TOKEN_BYTES), len(TOKEN_BYTES) + 3)
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}assistant:"
)

TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER["num_position_embeddings"] = 25
QWEN_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "image_mean": [0.5, 0.4, 0.3]}
QWEN_PROCESSOR["size"] = {"shortest_edge": 512, "longest_edge": 3000}
QWEN3_VL = COMMON | {"num_hidden_layers": 3, "head_dim": 32}
QWEN3_VL["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": [7, 5, 4]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}

# The text models have other tests' shapes, whose kernels a card has compiled already.
# For each: config.json, and the image processor's config.
VISION_MODELS = {
    "smolvlm": (
        {
            "model_type": "idefics3",
            "image_token_id": IMAGE,
            "scale_factor": 2,
            "text_config": COMMON | {"model_type": "llama"},
            "vision_config": TOWER
            | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24},
        },
        {"size": {"longest_edge": 46}, "max_image_size": {"longest_edge": 24}},
    ),
    "qwen3_vl": (
        {
            "model_type": "qwen3_vl",
            "text_config": QWEN3_VL,
            "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        }
        | QWEN_TOKENS,
        QWEN_PROCESSOR,
    ),
    "qwen3_vl_moe": (
        {
            "model_type": "qwen3_vl_moe",
            "tie_word_embeddings": False,
            "text_config": QWEN3_VL | EXPERTS,
            "vision_config": QWEN_TOWER | {"depth": 1, "deepstack_visual_indexes": [0]},
        }
        | QWEN_TOKENS,
        QWEN_PROCESSOR,
    ),
    "qwen3_5": (
        {
            "model_type": "qwen3_5",
            "text_config": QWEN3_5,
            "vision_config": QWEN_TOWER | {"depth": 2},
        }
        | QWEN_TOKENS,
        QWEN_PROCESSOR,
    ),
    "gemma4": (
        {
            "model_type": "gemma4",
            "image_token_id": IMAGE,
            "boi_token_id": OPEN,
            "eoi_token_id": CLOSE,
            "text_config": FAMILY_CONFIGS["gemma4-small"]["text_config"],
            "vision_config": TOWER
            | {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 3}
            | {"head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 140}
            | {"use_clipped_linears": True, "standardize": True},
        },
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
}

# As in the larger sizes. The window is shorter than an image.
TWO_WAY = GEMMA4 | KEYS_AS_VALUES | {"use_bidirectional_attention": "vision"}
_config, _processor = VISION_MODELS["gemma4"]
_tower = _config["vision_config"] | {"num_hidden_layers": 1, "use_clipped_linears": False}
VISION_MODELS["gemma4-large"] = (
    _config | {"text_config": TWO_WAY, "vision_config": _tower},
    _processor,
)
# It attends both ways by default.
_embedder = {"patch_size": 4, "pooling_kernel_size": 2, "mm_posemb_size": 70}
VISION_MODELS["gemma4_unified"] = (
    _config
    | {"model_type": "gemma4_unified"}
    | {"text_config": GEMMA4 | KEYS_AS_VALUES | {"model_type": "gemma4_unified_text"}}
    | {"vision_config": _embedder | {"mm_embed_dim": 48, "output_proj_dims": 48}},
    _processor,
)


def draw_picture(height, width, seed=0):
    """Draw RGB bytes with waves and noise, so that neither resizing nor position is neutral."""
    rng = np.random.RandomState([seed, height, width])
    phases = np.indices((height, width)).transpose(1, 2, 0) @ rng.uniform(0, 0.6, (2, 3))
    return (127 + 90 * np.sin(phases) + rng.uniform(-35, 35, phases.shape)).astype(np.uint8)


def file_of(picture, kind="PNG", **options):
    """Save an array, or an image of Pillow's."""
    from PIL import Image

    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(picture):
    return {"type": "image_url", "image_url": {"url": data_url(file_of(picture))}}


# One is shrunk and wide, and the other is stretched and tall.
PARTS = ["Here is one: ", draw_picture(61, 97), " and ", draw_picture(19, 7), "Which is larger?"]


def chat_of(parts=PARTS):
    content = [{"type": "text", "text": p} if isinstance(p, str) else image_part(p) for p in parts]
    return [{"role": "user", "content": content}]


@cache
def vision_golden(name):
    return json.loads((GOLDENS / f"{name}.json").read_text())


def draw_vision_tensors(shapes, seed):
    tensors = draw_tensors(shapes, seed)
    for name, values in tensors.items():
        if name.endswith(("_min", "_max")):  # near enough to bite
            values += 2 if name.endswith("_max") else -2
    return tensors


def vision_tensors(name, step=0):
    return draw_vision_tensors(vision_golden(name)["saved"], step)


def write_vision_model(name, folder, tensors=None):
    config, processor = VISION_MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    save_file(tensors or vision_tensors(name), folder / "model.safetensors", {"format": "pt"})
    image = "<open><image><close>" if name.startswith("qwen") else "<image>"
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", image))
    spec = json.loads((write_byte_tokenizer(folder) / "tokenizer.json").read_text())
    first = spec["added_tokens"][0]
    spec["added_tokens"] += [first | {"id": n, "content": m} for n, m in enumerate(MARKERS, IMAGE)]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder
