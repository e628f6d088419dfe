"""Multi-head latent attention, and the indexer of sparse attention."""
