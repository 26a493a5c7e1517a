"""What observations and actions look like: layouts, frame stacks, action codecs and targets."""
