"""Synthetic weather. Sampling its parameters is separate from rendering them."""
