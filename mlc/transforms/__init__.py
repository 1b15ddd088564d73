"""The passes, one to a file. Each reads only the module and its own options."""
