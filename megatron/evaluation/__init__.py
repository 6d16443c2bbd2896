"""The `evaluate` command: how well a model uses a long context."""
