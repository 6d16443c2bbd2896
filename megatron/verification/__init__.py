"""Trains a layout and one process side by side, and compares them."""
