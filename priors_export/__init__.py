"""Extracts text priors with vision-language models, in PyTorch."""
