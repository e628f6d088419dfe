"""The `sluice` command: the supervisor, the single services and the clients."""
