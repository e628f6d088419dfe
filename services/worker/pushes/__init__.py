"""Receives the weights that a trainer pushes, in each of the peers' protocols."""
