"""ASA's photo editors, proposers and verifiers. `choice.py` finds each by name."""
