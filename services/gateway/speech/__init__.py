"""The gateway's side of a pipeline: text goes out to the stages in chunks, and audio returns."""
