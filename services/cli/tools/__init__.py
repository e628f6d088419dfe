"""The commands that need no gateway: doctor, keys and probe."""
