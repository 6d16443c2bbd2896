"""Check that a checkpoint is whole, and say what it holds."""

from collections.abc import Sequence

from megatron.cli.startup import importing
from megatron.config.run import QKV_LAYOUTS
from megatron.errors import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="python -m megatron inspect", description=__doc__, allow_abbrev=False)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("source", nargs="?", help="a folder in any format, a hub name, or one pickled file")
    given.add_argument("--input", metavar="SOURCE", help="the same")
    parser.add_argument("--tensors", action="store_true", help="list the logical tensors too")
    parser.add_argument("--qkv-layout", choices=QKV_LAYOUTS)
    parser.add_argument("--true-vocab-size", type=int)
    args = parser.parse_args(argv)
    with importing():
        from megatron.cli.work.inspect import inspect
    inspect(args)
