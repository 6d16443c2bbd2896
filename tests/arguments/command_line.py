"""A small command line that tests add flags to."""

import shlex

import pytest

from megatron.config.arguments import parse_run
from megatron.errors import UsageError

BASE = {
    "--num-layers": "2",
    "--hidden-size": "32",
    "--num-attention-heads": "4",
    "--seq-length": "16",
    "--max-position-embeddings": "16",
    "--micro-batch-size": "2",
    "--train-iters": "10",
    "--lr": "0.01",
}


def argv(flags="", without=""):
    kept = [word for name, value in BASE.items() if name not in without.split() for word in (name, value)]
    return kept + shlex.split(flags)


def parse(flags="", *, without="", world_size=1):
    return parse_run(argv(flags, without), world_size)


def refusal(flags="", **options):
    with pytest.raises(UsageError) as caught:
        parse(flags, **options)
    return str(caught.value)
