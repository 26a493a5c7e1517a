"""The vocabulary: layouts of observations, action spaces, `Threat`, `Attack` and `Victim`."""
