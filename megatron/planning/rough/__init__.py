"""Rough formulas, which only choose the few layouts that are traced. No figure that a user sees comes from them."""
