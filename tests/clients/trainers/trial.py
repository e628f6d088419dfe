"""What every driver does around its trainer: change the weights, and check rollouts against them.

A driver runs in the trainers' environment, as `python DRIVER URL MODEL_FOLDER`.
"""

import asyncio
import copy
import json
import re
import sys
import time
import urllib.request

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from stand_ins import HAS_CARD, stay_on_loopback

DEVICE = "cuda" if HAS_CARD else "cpu"
BUDGET = 2000 if HAS_CARD else 96  # tokens: enough that a rollout is still running when it is met
TEMPERATURE, TOP_K, TOP_P = 1.3, 20, 0.9
TOLERANCE = 0.005
MESSAGES = [{"role": "user", "content": "Write a very long story about a river."}]


class Trial:
    """A server, and transformers' model before and after the latest training step."""

    def __init__(self):
        stay_on_loopback()
        torch.manual_seed(0)
        self.url, self.folder = sys.argv[1:3]
        self.address = self.url.removeprefix("http://")
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.prompt = self.tokenizer.apply_chat_template(
            MESSAGES, add_generation_prompt=True, return_dict=False
        )
        self.model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        self.model.to(DEVICE)
        self.old = self.base = None
        self.forbidden = []  # tokens that the requests rule out

    def join_group(self):
        """Be the only rank of a trainer."""
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    @torch.no_grad()
    def train(self):
        """Move every weight, to a value that bf16 holds, so that no trainer's cast changes it."""
        self.old = copy.deepcopy(self.model)
        for weight in self.model.parameters():
            weight.copy_((weight * (1 + 0.05 * torch.randn_like(weight))).bfloat16())

    @torch.no_grad()
    def train_adapter(self, tensors, scale):
        """Draw a trainer's factors anew, in place, and merge them into the base weights here."""
        self.old, self.base = self.model, self.base or self.model
        self.model = copy.deepcopy(self.base)
        for name in (name for name in tensors if ".lora_A." in name):
            a, b = tensors[name], tensors[name.replace(".lora_A.", ".lora_B.")]
            for factor in (a, b):
                factor.copy_((0.04 * torch.randn_like(factor)).bfloat16())
            module = name.removeprefix("base_model.model.").partition(".lora_A.")[0]
            self.model.get_submodule(module).weight += scale * b.float() @ a.float()

    def adapters(self):
        with urllib.request.urlopen(f"{self.url}/v1/models") as reply:
            return [one["id"] for one in json.load(reply)["data"] if one["parent"]]

    async def interrupt(self, rollout, update):
        """Call `update` in a thread when `rollout` has a few tokens. Return what `rollout` does."""
        goal, deadline = self.steps() + 4, time.monotonic() + 120
        task = asyncio.ensure_future(rollout)
        while self.steps() < goal and not task.done():
            assert time.monotonic() < deadline, "the rollout did not begin"
            await asyncio.sleep(0.01)
        await (update() if asyncio.iscoroutinefunction(update) else asyncio.to_thread(update))
        return await task

    def steps(self):
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            counts = re.findall(
                r"vllm:iteration_tokens_total_count\S* (\S+)", reply.read().decode()
            )
        return sum(map(float, counts))

    @torch.no_grad()
    def logprobs(self, model, tokens, kept=0, temperature=TEMPERATURE):
        """Transformers' logprobs of `tokens[kept:]`, where the old weights drew the first `kept`.

        Their KV stays, for the prompt and all of those but the last, which no step had read yet.
        """
        ids = torch.tensor([self.prompt + list(tokens)], device=DEVICE)
        start = len(self.prompt) + kept - 1 if kept else 0
        cache = self.old(ids[:, :start]).past_key_values if kept else None
        logits = model(ids[:, start:-1], past_key_values=cache).logits[0, kept - len(tokens) :]
        logits[:, self.forbidden] = -torch.inf
        drawn = ids[0, kept - len(tokens) :, None]
        return (logits / temperature).log_softmax(-1).gather(1, drawn)[:, 0].cpu()

    def check(self, what, tokens, logprobs, temperature=TEMPERATURE):
        """Assert that the present weights made all of this rollout."""
        ours = torch.tensor(logprobs)
        gap = largest(ours - self.logprobs(self.model, tokens, temperature=temperature))
        stale = self.old and largest(ours - self.logprobs(self.old, tokens, 0, temperature))
        report(what, f"{len(tokens)} tokens", gap, stale)

    @torch.no_grad()
    def check_masks(self, what, tokens, logprobs, masks):
        """Assert that each mask is what transformers' filters keep, with logprobs over it."""
        ids = torch.tensor([self.prompt + list(tokens)], device=DEVICE)
        logits = self.model(ids[:, :-1]).logits[0, -len(tokens) :].cpu() / TEMPERATURE
        logits = TopPLogitsWarper(TOP_P)(None, TopKLogitsWarper(TOP_K)(None, logits))
        assert [*map(sorted, masks)] == [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
        theirs = logits.log_softmax(-1)[range(len(tokens)), tokens]
        size = f"{len(tokens)} tokens of {sum(map(len, masks))} kept"
        report(what, size, largest(torch.tensor(logprobs) - theirs), None)

    def check_interrupted(self, what, tokens, logprobs, keeps_kv=False):
        """Assert that the old weights began this rollout, and that the new ones finished it."""
        ours = torch.tensor(logprobs)
        stale = ours - self.logprobs(self.old, tokens)
        assert largest(stale) > TOLERANCE, f"{what}: the old weights made every token"
        parted = int((stale.abs() > TOLERANCE).nonzero()[0])
        assert parted > 0, f"{what}: the old weights made no token"

        def gap_after(made):
            if keeps_kv:
                return largest(ours[made:] - self.logprobs(self.model, tokens, kept=made))
            return largest((ours - self.logprobs(self.model, tokens))[made:])

        # Both sets of weights may be sure of the first few new tokens, and so agree on them.
        splits = range(parted, max(parted - 6, 0), -1)
        gap, made = min((max(gap_after(made), largest(stale[:made])), made) for made in splits)
        report(what, f"{made} old and {len(tokens) - made} new tokens", gap, largest(stale))


def largest(differences):
    return float(differences.abs().max())


def report(what, size, gap, stale):
    control = f", and {stale:.2f} from the old weights'" if stale else ""
    print(f"CHECKED {what}: {size}, at most {gap:.1e} from transformers'{control}", flush=True)
    assert gap < TOLERANCE, what
    assert stale is None or stale > 10 * TOLERANCE, f"{what}: the old weights would pass too"
