"""What is to be planned: the user's flags, which become a run once a layout's flags are added."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron.checkpointing.description import describe_model
from megatron.checkpointing.formats import format_of
from megatron.config import ModelConfig, adoption, arguments, finetune
from megatron.config.flags import FLAGS
from megatron.config.run import RunConfig, TokenizerConfig
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.planning.layouts import LAYOUT_FIELDS, Layout, Space
from megatron.planning.ranks import Parse, parse_for_some_ranks
from megatron.training.starting_point import check_same_config

_FIRST_LENGTH = 8192  # from which the longest is sought
# The search divides by these before a run's own checks see them.
_POSITIVE = ("seq_length", "micro_batch_size", "global_batch_size", "moe_expert_parallel_size")


@dataclass(frozen=True)
class Job:
    parse: Parse
    ranks: int
    seq_length: int
    vocab_size: int
    loaded: ModelConfig | None
    finds_length: bool  # whether the user asked for the longest `seq_length`
    keeps_layout: bool  # whether the layout flags that were not typed keep their defaults

    @classmethod
    def read(cls, parse: Parse, ranks: int, *, finds_length: bool = False, keeps_layout: bool = False) -> "Job":
        args = parse_for_some_ranks(parse, ranks)
        for name in _POSITIVE:
            if (value := getattr(args, name)) is not None and value < 1:
                raise UsageError(f"{FLAGS[name].names[0]} must be positive, not {value}")
        if not (args.seq_length or finds_length):
            raise UsageError("give the tokens in a sample with --seq-length, or ask for the most with --longest")
        loaded = _loaded_model(args)
        positions = args.max_position_embeddings or (loaded and loaded.max_position_embeddings)
        seq_length = args.seq_length or min(_FIRST_LENGTH, positions or _FIRST_LENGTH)
        return cls(parse, ranks, seq_length, _vocab_size(args, loaded), loaded, finds_length, keeps_layout)

    def run(self, flags: Sequence[str]) -> RunConfig:
        """It refuses what a run with these flags would."""
        return self._run(self.parse(["--seq-length", str(self.seq_length), *flags], self.ranks))

    def run_as_typed(self) -> RunConfig:
        has_size = self._args.micro_batch_size is not None
        return self.run([] if has_size else ["--micro-batch-size", "1"])

    def why_no_layout(self) -> UsageError:
        kept = " ".join(FLAGS[name].spell(value) for name, value in self._kept.items())
        with_kept = f" with {kept}" if kept else ""
        if "global_batch_size" not in self._args.given:
            return UsageError(f"no layout divides this model among {self.ranks} ranks{with_kept}; change --ranks")
        return UsageError(
            f"no layout gives {self.ranks} ranks work on a batch of {self._args.global_batch_size}{with_kept}; "
            "change --ranks or --global-batch-size"
        )

    def flags(self, layout: Layout) -> list[str]:
        return layout.flags(self._kept)

    def length_flags(self) -> list[str]:
        """What a run needs beside the user's flags, if the length was not theirs."""
        if not self.finds_length:
            return []
        flags = ["--seq-length", str(self.seq_length)]
        if self.model.learned_positions and self.most_tokens is None:
            flags += ["--max-position-embeddings", str(self.seq_length)]
        return flags

    def space(self, has_gpu: bool) -> Space:
        args = self._args
        packs = finetune.is_asked_for(args)
        return Space(
            model=self.model,
            seq_length=self.seq_length,
            samples=args.global_batch_size if packs or "global_batch_size" in args.given else None,
            packs_samples=packs,
            ranks=self.ranks,
            has_gpu=has_gpu,
            kept=asdict(Layout.of(self.run_as_typed())) if self.keeps_layout else self._kept,
        )

    @cached_property
    def model(self) -> ModelConfig:
        """It also refuses whatever is wrong with the flags in every layout."""
        args = parse_for_some_ranks(
            lambda _, ranks: self.parse(["--seq-length", str(self.seq_length)], ranks), self.ranks
        )
        args.micro_batch_size, args.world_size = args.micro_batch_size or 1, args.world_size // args.data_parallel_size
        args.global_batch_size, args.moe_expert_parallel_size = args.global_batch_size or args.micro_batch_size, 1
        return self._run(args).model

    @property
    def most_tokens(self) -> int | None:
        """That a run accepts without other model flags."""
        is_fixed = "max_position_embeddings" in self._args.given or (self.loaded and self.loaded.learned_positions)
        return self.model.max_position_embeddings if is_fixed else None

    @cached_property
    def _args(self) -> argparse.Namespace:
        return parse_for_some_ranks(self.parse, self.ranks)

    @cached_property
    def _kept(self) -> dict[str, Any]:
        kept = {name: getattr(self._args, name) for name in LAYOUT_FIELDS if name in self._args.given}
        if not self.model.has_experts:
            kept.pop("moe_expert_parallel_size", None)  # a run ignores it
        return kept

    def _run(self, args: argparse.Namespace) -> RunConfig:
        if self.loaded:
            adoption.adopt(args, self.loaded, None)
        # A run needs these, and no layout depends on them.
        args.lr = max(args.min_lr, 1e-4) if args.lr is None else args.lr
        args.max_position_embeddings = args.max_position_embeddings or self.seq_length
        if not (args.train_iters or args.train_samples or args.train_tokens):
            args.train_tokens = 2**62
        if finetune.is_asked_for(args):
            options = finetune.finetune_config(args)
            if options.objective == "dpo":
                finetune.turn_dropout_off(args)
            run: RunConfig = finetune.finetune_run(args, options)
        else:
            run = arguments.run_config_from_args(args)
        model = replace(run.model, vocab_size=self.vocab_size)
        if self.loaded:
            check_same_config(model, self.loaded, args.load, finetunes=True, only_evaluates=False)
        return replace(run, model=model)


def _loaded_model(args: argparse.Namespace) -> ModelConfig | None:
    if not args.load:
        return None
    path = Path(args.load).expanduser() / (args.load_tag or "")
    is_saved = path.is_file() or format_of(path) is not None
    if args.num_layers and not is_saved and not args.finetune:
        return None  # a run that is to resume itself, and has not started yet
    return describe_model(str(path) if path.exists() else args.load, args.qkv_layout)


def _vocab_size(args: argparse.Namespace, loaded: ModelConfig | None) -> int:
    """A run takes the larger of its tokenizer's and its checkpoint's."""
    words = args.vocab_size or 0
    if args.tokenizer_type == "NullTokenizer" or not words:
        try:
            words = build_tokenizer(arguments.section(TokenizerConfig, args)).vocab_size
        except UsageError as error:
            if not loaded:
                raise UsageError(
                    f"give the number of words with --vocab-size, or a tokenizer that loads: {error}"
                ) from error
    return max(words, loaded.vocab_size or 0) if loaded else words
