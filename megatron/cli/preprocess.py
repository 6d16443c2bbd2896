"""Turn JSON Lines, Parquet or Arrow, with one document in each line or row, into an indexed dataset."""

import argparse
import os
from collections.abc import Sequence

from megatron.config import arguments, limits
from megatron.config.run import TOKENIZER_TYPES, TokenizerConfig
from megatron.data.inputs import find_files
from megatron.data.preprocess import preprocess
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import Parser, UsageError

_JSON_KEY = "text"


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="python -m megatron preprocess", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--input", required=True, nargs="+", action="extend", metavar="PATH", help="files, folders or quoted patterns")
    add("--output-prefix", required=True, metavar="PREFIX", help="writes PREFIX_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", action="extend", metavar="KEY", help=f"a dataset of each (default: {_JSON_KEY})")
    add("--append-eod", action="store_true", help="end each document with the end-of-document token")
    add("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="processes (default: %(default)s)")

    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer-type", required=True, metavar="TYPE", help=", ".join(TOKENIZER_TYPES))
    add("--vocab-file", help="GPT2BPETokenizer's vocab.json")
    add("--merge-file", help="GPT2BPETokenizer's merges.txt")
    add("--tokenizer-model", help="a SentencePiece model, or HFTokenizer's folder or hub name")
    add("--vocab-size", type=int, default=786, help="NullTokenizer's end-of-document id (default: %(default)s)")
    add("--vocab-extra-ids", type=int, help="extra ids for SentencePieceTokenizer")
    add("--parse-special-tokens", action="store_true", help="read text such as <|im_start|> as that token")
    add("--trust-remote-code", action="store_true", help="let HFTokenizer run the tokenizer's own code")

    add = parser.add_argument_group("accepted for Megatron-DeepSpeed's scripts; the output is the same").add_argument
    add("--dataset-impl", default="mmap", metavar="mmap")
    add("--partitions", type=int, default=1, metavar="N")
    add("--log-interval", type=int, metavar="N")
    add("--seq-length", type=int, metavar="N")
    add("--lang")
    add("--keep-newlines", action="store_true")
    add("--split-sentences", action="store_true", help=argparse.SUPPRESS)
    return parser


def _refuse_unsupported(args: argparse.Namespace) -> None:
    if args.split_sentences:
        raise UsageError(
            "--split-sentences is not supported, and GPT training does not need it; "
            "remove it, or give each document as a JSON list of sentences"
        )
    if args.dataset_impl != "mmap":
        raise UsageError(f"--dataset-impl {args.dataset_impl} is not supported; use mmap")
    for name in ("workers", "partitions"):
        if getattr(args, name) < 1:
            raise UsageError(f"--{name} {getattr(args, name)} must be at least 1")
    limits.check("workers", args.workers)


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    _refuse_unsupported(args)
    paths = [path for name in args.input for path in find_files(name)]
    tokenizer = build_tokenizer(arguments.section(TokenizerConfig, args), args.parse_special_tokens)
    keys = args.json_keys or [_JSON_KEY]
    datasets = preprocess(
        paths, args.output_prefix, tokenizer, keys=keys, append_eod=args.append_eod, workers=args.workers
    )
    print(f"read {datasets[0].index.documents} documents from {len(paths)} file{'' if len(paths) == 1 else 's'}")
    for dataset in datasets:
        print(dataset.summary())
