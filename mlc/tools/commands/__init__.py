"""A module for each command of `mlc`. Its `main` takes the flags, and may return figures."""
