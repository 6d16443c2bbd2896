"""To and from Hugging Face. It is `python -m megatron convert` under Megatron-DeepSpeed's name and flags."""

import sys

from megatron.cli import run

if __name__ == "__main__":
    run("upstream_tools", ["hf2megads_weight_converter", *sys.argv[1:]])
