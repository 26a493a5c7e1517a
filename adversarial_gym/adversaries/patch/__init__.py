"""The training of a patch: its place, its picture, and its judging in play."""
