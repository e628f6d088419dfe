"""From the pictures that a request names to the tiles and tokens of its prompt."""
