"""The Triton ops that make drafts: `kernels/drafts.py` has their protocols."""
