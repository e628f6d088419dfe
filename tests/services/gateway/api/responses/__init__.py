"""A package, so that its tests share one gateway and then stop it."""
