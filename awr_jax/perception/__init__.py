"""The built-in weather classifier, which supplies a prior when the user gives none."""
