"""The commands `mlc` and `mlc-opt`."""
