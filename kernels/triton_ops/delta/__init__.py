"""The gated delta net's kernels. `mixer.py` launches them, and `mixers/delta.py` has the sums."""
