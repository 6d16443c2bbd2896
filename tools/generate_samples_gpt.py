"""Continue prompts with any checkpoint. The same as `python -m megatron generate`."""

from megatron.cli import run

if __name__ == "__main__":
    run("generate")
