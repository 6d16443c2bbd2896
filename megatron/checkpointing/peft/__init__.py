"""The adapters of the peft library, in both directions."""
