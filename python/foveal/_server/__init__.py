"""The HTTP server: text and protocols, over the scheduler of the native engine."""
