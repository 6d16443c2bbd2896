"""Join indexed datasets in name order."""

from collections.abc import Sequence

from megatron.data.merge import find_datasets, merge
from megatron.errors import Parser, UsageError


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="python -m megatron merge", description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", required=True, nargs="+", action="extend", help="folders of datasets, or prefixes")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    args = parser.parse_args(argv)

    if args.output_prefix.endswith("/"):
        raise UsageError(f"--output-prefix {args.output_prefix} needs a file name, such as {args.output_prefix}merged")
    prefixes = find_datasets(args.input, args.output_prefix)
    print(merge(prefixes, args.output_prefix).summary())
