"""How much of a victim an attacker may see. Registering env ids reads it, so it needs no torch."""

import enum


class Access(enum.Flag):
    NONE = 0
    ACTIONS = enum.auto()
    SCORES = enum.auto()
    GRADIENTS = enum.auto()
    CRITIC = enum.auto()
