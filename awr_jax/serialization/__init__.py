"""Exports, work directories and checkpoints in storage."""
