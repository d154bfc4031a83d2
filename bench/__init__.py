"""Benchmarks of attention: beside its peers, over a sweep of shapes, and at great lengths."""
