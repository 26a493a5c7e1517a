"""An attack applied inside a Gymnasium env, a vector env, an SB3 `VecEnv` or a torchrl env."""
