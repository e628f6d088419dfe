"""Models, each written once as arithmetic over the ops."""
