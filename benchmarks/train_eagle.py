"""Trains a small EAGLE-3 head on a chat model's own conversations. Needs PyTorch and transformers.

    python -P benchmarks/train_eagle.py MODEL_FOLDER HEAD_FOLDER
    python -m benchmarks.drafts greedy URL HEAD_FOLDER/prompts.json    for Sluice, and for vLLM

The model writes both turns of each conversation, so no data set is needed. The head learns the
model's distribution for its first draft alone. It is saved as SpecForge does, which vLLM reads too,
beside some prompts that it was not trained on.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

HELD_OUT = 32


class Head(torch.nn.Module):
    """One Llama layer over the next token's embedding and three of the model's hidden states."""

    def __init__(self, config: Any, vocab: int) -> None:
        from transformers.models.llama import modeling_llama as llama

        super().__init__()
        width, self.rope = config.hidden_size, llama.LlamaRotaryEmbedding(config)
        self.fc = torch.nn.Linear(3 * width, width, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=False))
        self.norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = torch.nn.Linear(width, vocab, bias=False)

    def forward(self, states: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        layer, x = self.midlayer, self.fc(states).float()
        joined = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(x)], -1)
        positions = self.rope(x, torch.arange(x.shape[1], device=x.device)[None])
        x = x + layer.self_attn(joined, position_embeddings=positions, attention_mask=None)[0]
        return self.lm_head(self.norm(x + layer.mlp(layer.post_attention_layernorm(x))))


def converse(model: Any, tokenizer: Any, count: int, length: int) -> tuple[Any, list[list[int]]]:
    """Sample users' turns, and replies. Return both, padded with -1, and the prompts alone."""
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "\0"}], tokenize=False, add_generation_prompt=True
    )
    opening, closing = chat.split("\0")

    def go_on(texts: list[str], tokens: int, temperature: float) -> list[str]:
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
        sampling = {"do_sample": True, "temperature": temperature, "max_new_tokens": tokens}
        ids = model.generate(**inputs.to(model.device), **sampling)[:, inputs.input_ids.shape[1] :]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    prompts = [opening + own + closing for own in go_on([opening] * count, length // 4, 1.0)]
    whole = map(str.__add__, prompts, go_on(prompts, length, 0.6))
    padded = tokenizer(list(whole), padding=True, padding_side="right", return_tensors="pt")
    ids = padded.input_ids.masked_fill(padded.attention_mask == 0, -1)
    return ids.to(model.device), tokenizer(prompts).input_ids


def hidden_states(model: Any, data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute once, for every token, the states that the head reads and the model's last."""
    layers, read, last = model.config.num_hidden_layers, [], []
    for ids in data.clamp(min=0).split(128):
        states = model.model(ids, output_hidden_states=True, use_cache=False).hidden_states
        read.append(torch.cat([states[n] for n in (2, layers // 2, layers - 3)], -1))
        last.append(states[-1])
    return torch.cat(read), torch.cat(last)


def train(model: Any, head: Head, data: torch.Tensor, vocab: torch.Tensor, steps: int) -> None:
    (read, last), own_head = hidden_states(model, data), model.lm_head.weight[vocab]
    optimizer = torch.optim.AdamW(head.parameters(), 2e-3, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for step in range(steps):
        batch = torch.randint(len(data), [min(len(data), 32)], device=data.device)
        ids = data[batch, 1:]
        embedded, counts = model.get_input_embeddings()(ids.clamp(min=0)), ids >= 0
        wanted = (last[batch, 1:] @ own_head.T).softmax(-1, torch.float32)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            logits = head(read[batch, :-1], embedded.float())
        losses = -(wanted * logits.log_softmax(-1, torch.float32)).sum(-1)
        loss = (losses * counts).sum() / counts.sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps - 1:
            right = (logits.argmax(-1) == wanted.argmax(-1))[counts].float().mean()
            print(f"step {step}: loss {loss:.3f}, first drafts right {right:.3f}", flush=True)


def save(head: Head, config: Any, vocab: torch.Tensor, folder: Path) -> None:
    tensors = {name: values.bfloat16().cpu() for name, values in head.state_dict().items()}
    tensors["d2t"] = vocab.cpu() - torch.arange(len(vocab))
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), vocab.cpu())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(vocab)}
    own |= {"num_hidden_layers": 1, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | own))


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="of the Llama family, such as SmolLM2-135M-Instruct")
    parser.add_argument("head", type=Path)
    for name, default in [
        ("conversations", 2048),
        ("length", 128),
        ("steps", 1000),
        ("vocab", 8192),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # which plans anew for each length of a reply
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, use_kernels=False
    )
    model.requires_grad_(False).to(device)
    data, prompts = converse(model, tokenizer, args.conversations, args.length)
    held_out = min(HELD_OUT, len(data) // 2)
    data = data[held_out:]
    seen = torch.bincount(data[data >= 0], minlength=model.config.vocab_size)
    vocab = seen.topk(args.vocab).indices.sort().values
    head = Head(model.config, args.vocab).to(device)
    head.lm_head.weight.data.copy_(model.lm_head.weight[vocab])
    train(model, head, data, vocab, args.steps)
    args.head.mkdir(parents=True, exist_ok=True)
    save(head, model.config, vocab, args.head)
    (args.head / "prompts.json").write_text(json.dumps(prompts[:held_out]))


if __name__ == "__main__":
    main()
