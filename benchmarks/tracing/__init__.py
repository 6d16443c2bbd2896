"""Runs the product on a GPU that is not there, and counts what it asks of it."""
