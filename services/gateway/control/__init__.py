"""Admin operations: control state in SQL, its mirror in Redis, and prepare, commit, apply."""
