"""Experiments. Each module overrides fields of `base`, and its name is a `--config` value."""
