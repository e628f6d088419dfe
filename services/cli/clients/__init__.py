"""The commands that talk to a running server: chat, bench and admin."""
