"""What a replica reports: its heartbeat's figures, and its requests' spans."""
