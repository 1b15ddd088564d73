"""The programs that mlc is measured on, and the scripts that measure them."""
