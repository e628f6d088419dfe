"""lm-eval through a running server, beside lm-eval on transformers, on two small local tasks.

    python benchmarks/evaluation.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Run it in an environment of its own with `lm-eval[api]`, torch, transformers and accelerate.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Australia": "Canberra",
    "Colombia": "Bogotá",
    "Bhutan": "Thimphu",
    "Turkey": "Ankara",
    "Nigeria": "Abuja",
    "Moldova": "Chișinău",
    "Canada": "Ottawa",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def questions() -> list[dict[str, Any]]:
    cities, rows = list(CAPITALS.values()), []
    for at, (country, city) in enumerate(CAPITALS.items()):
        lead = f"The capital of Italy is Rome.\nThe capital of {country} is"
        rows.append({"question": lead, "answer": city, "choices": (cities * 2)[at : at + 4]})
    for a, b in ((a, b) for a in range(3, 19, 4) for b in range(2, 16, 2)):
        choices = [str(a + b + miss) for miss in (0, -1, 1, 2)]
        rows.append(
            {"question": f"1 + 1 = 2\n{a} + {b} =", "answer": choices[0], "choices": choices}
        )
    return [row | {"label": 0} for row in rows]


def write_tasks(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, questions())))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common = {"task": name, "test_split": "test", "doc_to_text": "question"}
        (folder / f"{name}.yaml").write_text(json.dumps(source | common | task))  # JSON is YAML


def evaluate(folder: Path, backend: str, arguments: str) -> tuple[Any, dict[str, list[Any]]]:
    """The scores, and the model's answers to each task."""
    output = folder / backend
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--include_path", ".", "--tasks", ",".join(TASKS), "--batch_size", "8"]
    command += ["--device", "cpu", "--log_samples", "--output_path", str(output)]
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    answers = {}
    for name in TASKS:
        lines = next(output.rglob(f"samples_{name}_*")).read_text().splitlines()
        answers[name] = [answer for line in lines for answer in json.loads(line)["filtered_resps"]]
    return json.loads(next(output.rglob("results_*")).read_text())["results"], answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder))
        served = f"model={options.model},base_url={options.url}/v1/completions"
        scores, answers = evaluate(Path(folder), "local-completions", served)
        reference, expected = evaluate(
            Path(folder), "hf", f"pretrained={options.model},dtype=float32"
        )
    for name, task in TASKS.items():
        line: dict[str, Any] = {"task": name, "requests": len(answers[name])}
        for metric in (entry["metric"] for entry in task["metric_list"]):
            key = f"{metric},none"
            line[metric] = {"sluice": scores[name][key], "transformers": reference[name][key]}
        pairs = list(zip(answers[name], expected[name], strict=True))
        if name == "choose":
            line["largest_gap"] = max(abs(float(a[0]) - float(b[0])) for a, b in pairs)
            line["same_greedy_flag"] = sum(a[1] == b[1] for a, b in pairs)
        else:
            line["same_text"] = sum(a == b for a, b in pairs)
        print(json.dumps(line))


if __name__ == "__main__":
    main()
