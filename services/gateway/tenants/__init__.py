"""Who is calling: keys, their rate limits, and their usage."""
