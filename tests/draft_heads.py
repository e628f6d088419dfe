"""Tiny models with draft heads, written from a seed. data/make_drafts.py makes their goldens."""

import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.family_models import draw_tensors, write_family_model
from tests.tiny_models import CONFIGS, PROMPTS, write_tiny_model

PROMPT = PROMPTS[2]
DEPTH, STEPS = 3, 6  # of the goldens: drafts from each position, and positions
# For each family, a layer of the kind that its head has.
MTP_LAYERS = {"qwen3_5_moe": 2, "glm4_moe": 2, "deepseek_v3": 2, "deepseek_v32": 2}
EAGLE_FORMS = ("specforge", "speculators", "modelopt")
EAGLE_VOCAB, EAGLE_TAPS, MODELOPT_TAPS = 300, [1, 0, 1], [0, 1, 2]
LISTED = np.arange(3, 300, 37)  # the columns of the logits that the goldens have


def write_model(name, folder):
    return (write_tiny_model if name in CONFIGS else write_family_model)(name, folder)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return config.get("text_config", config)


def mtp_tensors(name, folder, seed=0):
    """Draw a head for the model in a folder, under the names that its family publishes."""
    tensors, config = load_file(folder / "model.safetensors"), change_config(folder)
    hidden, is_qwen = config["hidden_size"], name.startswith("qwen")
    layer = "mtp.layers.0" if is_qwen else f"model.layers.{config['num_hidden_layers']}"
    like = re.compile(rf"model\.(language_model\.)?layers\.{MTP_LAYERS[name]}(\..*)")
    shapes = {layer + m[2]: own.shape for key, own in tensors.items() if (m := like.match(key))}
    if is_qwen:
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
        shapes["mtp.fc.weight"] = hidden, 2 * hidden
    else:
        norms = f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.shared_head.norm"
        shapes[f"{layer}.eh_proj.weight"] = hidden, 2 * hidden
        copies = f"{layer}.embed_tokens.weight", f"{layer}.shared_head.head.weight"
        shapes |= dict.fromkeys(copies, (config["vocab_size"], hidden))
    return draw_tensors(shapes | {f"{norm}.weight": (hidden,) for norm in norms}, 200 + seed)


def add_mtp(name, folder, seed=0):
    path = folder / "model.safetensors"
    save_file(load_file(path) | mtp_tensors(name, folder, seed), path, {"format": "pt"})
    if not name.startswith("qwen"):
        change_config(folder, num_nextn_predict_layers=1)
    return folder


def eagle_layer(hidden):
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-5,
    }


def write_eagle(form, model, folder, size=EAGLE_VOCAB):
    """Write a head for the model in another folder.

    That of speculators is of EAGLE-3.1, with its own embedding. ModelOpt's uses the model's LM
    head, and reads the last layer's output.
    """
    target = change_config(model)
    hidden, layer = target["hidden_size"], "midlayer" if form == "specforge" else "layers.0"
    shapes = {
        "fc": (hidden, 3 * hidden),
        "lm_head": (size, hidden),
        "norm": (hidden,),
        **{
            f"{layer}.{n}norm": (hidden,)
            for n in ("hidden_", "input_layer", "post_attention_layer")
        },
        **{f"{layer}.self_attn.{n}_proj": (64 if n == "q" else 32, 2 * hidden) for n in "qkv"},
        f"{layer}.self_attn.o_proj": (hidden, 64),
        **{f"{layer}.mlp.{n}_proj": (48, hidden) for n in ("gate", "up")},
        f"{layer}.mlp.down_proj": (hidden, 48),
    }
    config = eagle_layer(hidden) | {"vocab_size": target["vocab_size"]}
    if form == "specforge":
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [n - 1 for n in EAGLE_TAPS]}
    elif form == "modelopt":
        shapes["input_norm"], size = (3 * hidden,), target["vocab_size"]
        del shapes["lm_head"]
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": MODELOPT_TAPS}
        config["eagle_config"]["norm_before_fc"] = True
    else:
        shapes |= {f"fc_norm.{n}": (hidden,) for n in range(3)}
        shapes["embed_tokens"] = target["vocab_size"], hidden
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
        config |= {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": EAGLE_TAPS}
        config |= {"fc_norm": True, "norm_output": True}
    tensors = draw_tensors({f"{name}.weight": shape for name, shape in shapes.items()}, 7)
    ids = np.r_[3:9, np.linspace(9, target["vocab_size"] - 1, size - 6).astype(np.int64)]
    if form != "modelopt":
        tensors["d2t"] = ids - np.arange(size)
        tensors["t2d"] = np.isin(range(target["vocab_size"]), ids)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": size}))
    return folder
