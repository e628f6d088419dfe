"""Which replica runs each request, over Redis, and how a request fails over."""
