"""Runs examples/grpo.py: `python drive_grpo.py URL MODEL_FOLDER [ITS FLAGS]`."""

import runpy
import sys
from pathlib import Path

import torch
from trl.generation.vllm_client import VLLMClient

from stand_ins import HAS_CARD, cpu_as_card, free_port, stay_on_loopback

stay_on_loopback()
example = runpy.run_path(Path(__file__).parents[3] / "examples" / "grpo.py")
cpu_as_card()
if not HAS_CARD:  # TRL refuses any device but a card
    check = VLLMClient._check_weight_transfer
    VLLMClient._check_weight_transfer = lambda self, _: check(self, "cuda") and torch.device("cpu")

url, folder, *flags = sys.argv[1:]
sys.argv[1:] = ["--url", url, "--model", folder, "--group-port", str(free_port()), *flags]
steps = example["main"]()

assert any(step["grad_norm"] for step in steps[:-1]), "the weights never changed"
gap = max(step[f"{example['GAP']}/mean"] for step in steps)
assert gap < (0.06 if HAS_CARD else 1e-3)  # on a card, both sides compute in bf16
if len(steps) >= 30:
    rewards = [step["reward"] for step in steps]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2
