"""The later stages of a pipeline, each a process that is fed in chunks."""
