"""Each interface: its requests in, and its events and results out."""
