"""Train SmolLM2 with TRL's GRPO, on rollouts from Sluice, to answer in lists.

    CUDA_VISIBLE_DEVICES=0 sluice serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --logprobs-mode processed_logprobs &
    CUDA_VISIBLE_DEVICES=1 python examples/grpo.py

The trainer needs `pip install "trl[vllm]"`: it sends its weights with vLLM's NCCL code, after every
step. Each step prints the reward, and the gap between TRL's logprobs and Sluice's.
"""

import argparse
import statistics
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

QUESTIONS = ["Tell me about {}.", "Why do people like {}?", "Describe {} to a child."]
TOPICS = ["rivers", "cats", "music", "bread", "trains", "the moon", "chess", "rain", "bees", "maps"]
GAP = "sampling/sampling_logp_difference"


def commas(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """A tenth for each comma, up to 1. Answers differ in it from the start, so all groups teach."""
    return [min(reply["content"].count(",") / 10, 1) for [reply] in completions]


class Progress(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            print(
                f"step {state.global_step:3}  reward {logs['reward']:.3f}  "
                f"logprob gap: mean {logs[f'{GAP}/mean']:.1e}, largest {logs[f'{GAP}/max']:.1e}",
                flush=True,
            )


def train(options: argparse.Namespace, output: str) -> list[dict[str, float]]:
    """Return the metrics of each step."""
    config = GRPOConfig(
        output,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=options.url,
        vllm_group_port=options.group_port,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        num_generations=8,
        max_completion_length=32,
        learning_rate=3e-5,
        lr_scheduler_type="constant",  # in so few steps, a decay would halve what is learnt
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    questions = [question.format(topic) for question in QUESTIONS for topic in TOPICS]
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": q}] for q in questions]})
    trainer = GRPOTrainer(options.model, commas, config, prompts, callbacks=[Progress()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [logs for logs in trainer.state.log_history if "reward" in logs]


def main() -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--group-port", type=int, default=51216, help="where NCCL's ranks meet")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=64, help="answers a step, in eights")
    with tempfile.TemporaryDirectory() as output:
        steps = train(parser.parse_args(), output)
    first, last = (statistics.mean(s["reward"] for s in part) for part in (steps[:5], steps[-5:]))
    print(f"The reward went from {first:.3f} in the first five steps to {last:.3f} in the last.")
    return steps


if __name__ == "__main__":
    main()
