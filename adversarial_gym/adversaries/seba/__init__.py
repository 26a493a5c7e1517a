"""SEBA's training. `algorithm.py` follows the paper's Algorithm 1."""
