"""Optimized implementations of the models' operations, and the compiler hints that they need."""
