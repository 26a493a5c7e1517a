"""A pixel agent distilled from a teacher that sees the task's state."""
