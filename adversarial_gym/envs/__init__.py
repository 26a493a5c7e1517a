"""The registered envs: DeepMind Control, Atari, and episodes that a world model imagines."""
