"""A local web page on which to try the weights."""
