"""The engine, which plays episodes as the rows of one batch, and the envs that it steps."""
