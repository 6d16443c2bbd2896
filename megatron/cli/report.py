"""Say what this machine has and which kernels it can run, and check each of those against float64."""

from collections.abc import Sequence

from megatron.cli.startup import importing
from megatron.errors import Parser


def main(argv: Sequence[str]) -> None:
    Parser(prog="python -m megatron report", description=__doc__, allow_abbrev=False).parse_args(argv)
    with importing():
        from megatron.cli.work.report import report
    report()
