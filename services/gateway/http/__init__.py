"""HTTP plumbing that knows nothing of models: connections, bodies, errors and limits."""
