"""Sampling: logit adjustments, top-k and top-p, the draw, and logprobs."""
