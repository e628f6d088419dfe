"""The page at /console."""
