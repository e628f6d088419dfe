"""A scheduler's Output, decoded so that the top logprobs of prompts stay as MessagePack."""
# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are Structs)

from msgspec import Raw

from sluice.shared.protocol.messages import Delta, Output, Scores


class PackedScores(Scores):
    """A prompt's scores, with each position's top logprobs undecoded."""

    top_logprobs: list[Raw] = []  # type: ignore[assignment]


class PackedDelta(Delta):
    """A Delta with PackedScores."""

    prompt_scores: PackedScores | None = None


class PackedOutput(Output):
    """Decode an Output as this, and the top logprobs of its prompts stay packed."""

    deltas: list[PackedDelta] = []  # type: ignore[assignment]
