"""Compiles emitted source, and runs it on a GPU or, for checking, on the CPU."""
