"""The peers' routes by which a trainer pushes weights."""
