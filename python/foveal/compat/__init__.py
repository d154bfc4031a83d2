"""Other libraries' attention interfaces, on foveal. Each module needs its own library installed."""
