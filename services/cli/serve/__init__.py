"""`sluice serve` and the single-service commands: starting and supervising processes."""
