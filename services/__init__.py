"""One folder a process. Services meet in Redis and never import each other."""
