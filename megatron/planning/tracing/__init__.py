"""Runs the product on tensors without values, as one rank of a machine that is not there.

This package uses private parts of torch. tests/test_budgets.py and tests/planning fail if one moves.
"""
