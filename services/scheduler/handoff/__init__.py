"""Disaggregated prefill: handing a prompt's KV from a prefill replica to a decode one."""
