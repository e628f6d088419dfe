"""What the gateway, the scheduler and the worker share of structured output."""
