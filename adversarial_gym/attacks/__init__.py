"""One file for each attack, and a line for it in `registry.py`."""
