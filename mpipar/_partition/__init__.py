"""Chooses layouts: call by call, in the backward pass, and as a pass over a one-process graph."""
