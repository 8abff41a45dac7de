"""Finding, reading and writing image files."""
