"""What `foveal check` runs. It needs only NumPy."""
