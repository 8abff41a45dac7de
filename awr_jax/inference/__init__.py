"""Runs a network on images, directories and video frames."""
