"""The audit under natural changes: each factor's mildest break, and combinations."""
