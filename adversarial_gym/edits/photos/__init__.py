"""A user's labelled photos, as a Gymnasium env."""
