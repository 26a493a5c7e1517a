"""The agents that are trained here: their networks, recipes and checkpoints."""
