"""DrQ-SAC and Rainbow, trained from pixels."""
