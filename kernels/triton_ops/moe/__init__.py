"""Mixtures of experts: routing, and the grouped matmuls."""
