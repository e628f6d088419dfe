"""The tensor runtime under the ops: one adapter a framework, over a CPU or CUDA device."""
