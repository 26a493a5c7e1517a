"""The training of OPTIMAL and PA-AD, which are RL adversaries."""
