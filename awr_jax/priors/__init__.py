"""Text priors: their type, the files that store them, and the bank of ready-made ones."""
