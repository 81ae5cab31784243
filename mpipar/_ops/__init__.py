"""The public operators, composed of primitives."""
