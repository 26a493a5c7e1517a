"""Stable-Baselines3 as it is in memory and on disk: models, `VecEnv`s and RL Zoo folders."""
