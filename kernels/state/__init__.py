"""What stays on the device between steps: the rows' tables and the KV pool."""
