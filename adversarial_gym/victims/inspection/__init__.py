"""Looking into a user's agent and env: undeclared memory, and whether they are still the same."""
