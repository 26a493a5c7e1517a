"""A student that learns an agent's answers to clean frames, and gives them to changed ones."""
