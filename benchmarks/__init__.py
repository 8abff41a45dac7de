"""Measurements of speed and accuracy. They are not installed with the package."""
