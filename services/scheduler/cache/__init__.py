"""KV blocks as integers: the prefix cache, and transfers to and from the lower tiers."""
