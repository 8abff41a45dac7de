"""Scores restorations, compares runs, and writes reports."""
