"""The reference back end: host memory, and NumPy for every call."""
