"""Megatron-DeepSpeed's name for `python -m megatron merge`."""

from megatron.cli import run

if __name__ == "__main__":
    run("merge")
