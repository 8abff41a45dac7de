"""The train state, the step and the loop around them."""
