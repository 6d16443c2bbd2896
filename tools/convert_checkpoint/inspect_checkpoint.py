"""`python -m megatron inspect` under Megatron-DeepSpeed's name."""

from megatron.cli import run

if __name__ == "__main__":
    run("inspect")
