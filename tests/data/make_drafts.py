"""Write drafts.json: the logits of tiny draft heads, computed plainly, with no cache, in fp32.

transformers skips these heads, but has the models and the heads' layers. Run it as make_goldens.py:

    cd tests && python -m data.make_drafts
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.models.llama import modeling_llama as llama

sys.path.append(str(Path(__file__).parents[2]))
from tests import draft_heads as tiny


def load(folder):
    options = {"dtype": torch.float32, "use_kernels": False}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def rms_norm(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def mtp(name, folder):
    """Return the model, its states for the head, and the head as a function of whole sequences."""
    model = load(tiny.write_model(name, folder))
    head, stored = tiny.mtp_tensors(name, folder), load_file(folder / "model.safetensors")
    is_qwen, number = name.startswith("qwen"), tiny.MTP_LAYERS[name]
    own = "mtp.layers.0" if is_qwen else f"model.layers.{model.config.num_hidden_layers}"
    for key in stored:  # a second model has the head's layer in place of one of its own
        if match := re.match(rf"model\.(language_model\.)?layers\.{number}(\..*)", key):
            stored[key] = head[own + match[2]]
    (second := folder / "second").mkdir()
    (second / "config.json").write_text((folder / "config.json").read_text())
    save_file(stored, second / "model.safetensors", {"format": "pt"})
    carrier, passed = load(second), {}
    layer = carrier.model.layers[number]
    layer.register_forward_pre_hook(lambda _, args: (passed["in"], *args[1:]))
    layer.register_forward_hook(lambda _, args, out: passed.update(out=out))
    parts = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]
    parts = [f"mtp.{part}" for part in parts]
    if not is_qwen:
        parts = [f"{own}.{part}" for part in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    *norms, projection = (torch.tensor(head[f"{part}.weight"]) for part in parts)
    enorm, hnorm, norm = (weight + is_qwen for weight in norms)
    eps = model.config.rms_norm_eps

    def run(hidden, ids):
        halves = rms_norm(model.model.embed_tokens(ids), enorm, eps), rms_norm(hidden, hnorm, eps)
        passed["in"] = (torch.cat(halves, -1) @ projection.T)[None]
        carrier(ids[None], use_cache=False)
        out = passed["out"][0] if isinstance(passed["out"], tuple) else passed["out"]
        normed = rms_norm(out[0, -1], norm, eps)
        logits = model.lm_head(normed)
        return logits, logits.argmax(), normed

    return model, lambda ids: model.model(ids[None]).last_hidden_state[0], run


def eagle(form, folder):
    model = load(tiny.write_model("qwen3", folder))
    stored = load_file(tiny.write_eagle(form, folder, folder / "head") / "model.safetensors")
    head = {
        re.sub(r"^(midlayer|layers\.0)\.|\.weight$", "", name): torch.tensor(values)
        for name, values in stored.items()
    }
    config = transformers.LlamaConfig(**tiny.eagle_layer(model.config.hidden_size))
    rope, eps = llama.LlamaRotaryEmbedding(config), config.rms_norm_eps
    embedding = head.get("embed_tokens", model.model.embed_tokens.weight)
    lm_head, last = head.get("lm_head", model.lm_head.weight), {}
    offsets = head.get("d2t", torch.zeros(len(lm_head), dtype=torch.long))
    model.model.norm.register_forward_pre_hook(lambda _, args: last.update(output=args[0]))

    def states(ids):
        inputs = [*model(ids[None], output_hidden_states=True).hidden_states[:-1], last["output"]]
        read = [
            inputs[n][0] for n in (tiny.MODELOPT_TAPS if form == "modelopt" else tiny.EAGLE_TAPS)
        ]
        if form == "speculators":
            read = [rms_norm(x, head[f"fc_norm.{n}"], eps) for n, x in enumerate(read)]
        x = torch.cat(read, -1)
        return (rms_norm(x, head["input_norm"], eps) if form == "modelopt" else x) @ head["fc"].T

    def run(hidden, ids):
        normed = rms_norm(hidden, head["hidden_norm"], eps)
        x = torch.cat([rms_norm(embedding[ids], head["input_layernorm"], eps), normed], -1)
        q, k, v = (
            (x @ head[f"self_attn.{n}_proj"].T).view(1, len(ids), -1, 16).transpose(1, 2)
            for n in "qkv"
        )
        q, k = llama.apply_rotary_pos_emb(q, k, *rope(x, torch.arange(len(ids))[None]))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        x = (normed if form == "speculators" else hidden)[-1]
        x = x + head["self_attn.o_proj"] @ mixed[0, :, -1].flatten()
        y = rms_norm(x, head["post_attention_layernorm"], eps)
        gated = torch.nn.functional.silu(head["mlp.gate_proj"] @ y) * (head["mlp.up_proj"] @ y)
        x = x + head["mlp.down_proj"] @ gated
        logits = lm_head @ (final := rms_norm(x, head["norm"], eps))
        token = logits.argmax() + offsets[logits.argmax()]
        return logits, token, final if form == "speculators" else x

    return model, states, run


@torch.no_grad()
def golden(build, name):
    """After each greedy token, make DEPTH drafts, each from the head's own last state."""
    with tempfile.TemporaryDirectory() as folder:
        model, states, run = build(name, Path(folder))
    ids, drafts, listed = torch.tensor(tiny.PROMPT), [], []
    for _ in range(tiny.STEPS):
        hidden = states(ids)
        ids = torch.cat([ids, model(ids[None]).logits[0, -1].argmax()[None]])
        after = ids[1:]
        for _ in range(tiny.DEPTH):
            logits, token, state = run(hidden, after)
            assert (logits.topk(2).values.diff() < -1e-3).all(), "a tie"
            hidden, after = torch.cat([hidden, state[None]]), torch.cat([after, token[None]])
            drafts.append(token.item())
            listed.append([round(value, 4) for value in logits[tiny.LISTED].tolist()])
    return {"tokens": ids[len(tiny.PROMPT) :].tolist(), "drafts": drafts, "logits": listed}


if __name__ == "__main__":
    goldens = {name: golden(mtp, name) for name in tiny.MTP_LAYERS}
    goldens |= {form: golden(eagle, form) for form in tiny.EAGLE_FORMS}
    method = f"transformers {transformers.__version__}, fp32, greedy"
    text = json.dumps({"method": method, "heads": goldens}, separators=(",", ":"))
    Path(__file__).with_name("drafts.json").write_text(text + "\n")
