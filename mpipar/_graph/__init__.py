"""Values, the primitives and reverse-mode differentiation."""
