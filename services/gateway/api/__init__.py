"""The inference APIs: their routes, their bodies and the JSON of their replies."""
