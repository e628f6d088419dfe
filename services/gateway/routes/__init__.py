"""One file for each API that the gateway speaks: its routes, and the JSON of their replies."""
