"""SEBA's training. `paper.py` follows the paper's Algorithm 1."""
