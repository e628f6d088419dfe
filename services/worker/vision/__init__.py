"""The vision towers, and the images that a worker holds for them."""
