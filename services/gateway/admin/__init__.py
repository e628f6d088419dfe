"""The admin routes, and the guard in front of them."""
