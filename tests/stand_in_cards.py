"""A stand-in nvidia-smi, for the tests of what happens on a machine with a card."""

import os

AMPERE = "NVIDIA A100-SXM4-80GB, 8.0, 550.54.15"
HOPPER = "NVIDIA H100 80GB HBM3, 9.0, 580.65.06"
BLACKWELL = "NVIDIA GeForce RTX 5090, 12.0, 570.133.07"
TURING = "Tesla T4, 7.5, 580.65.06"


def show_cards(monkeypatch, folder, *lines, status=0):
    """Put an nvidia-smi that prints these lines first on PATH."""
    program, text = folder / "nvidia-smi", "\n".join(lines)
    program.write_text(f"#!/bin/sh\ncat <<'END'\n{text}\nEND\nexit {status}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
