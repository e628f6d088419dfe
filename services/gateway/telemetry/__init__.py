"""What a gateway counts, traces and logs of its requests."""
