"""What may change in what an agent sees: one file for each threat, and a line in `registry.py`."""
