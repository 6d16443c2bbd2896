"""Changes TP and PP. It is `python -m megatron convert` under Megatron-DeepSpeed's name and flags."""

import sys

from megatron.cli import run

if __name__ == "__main__":
    run("upstream_tools", ["checkpoint_util", *sys.argv[1:]])
