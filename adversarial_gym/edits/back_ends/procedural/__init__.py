"""The back ends that need no generative model."""
