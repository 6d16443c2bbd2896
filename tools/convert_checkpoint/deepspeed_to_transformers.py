"""To Hugging Face. It is `python -m megatron convert` under Megatron-DeepSpeed's name and flags."""

import sys

from megatron.cli import run

if __name__ == "__main__":
    run("upstream_tools", ["deepspeed_to_transformers", *sys.argv[1:]])
