"""Reads Megatron-DeepSpeed's weights and the state of its run, at any TP and PP."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.megads import run_state, saved_args
from megatron.checkpointing.megads.expert_files import ExpertFiles
from megatron.checkpointing.megads.files import Save, Shard, check_shard, find_save
from megatron.checkpointing.megads.optimizer_files import OptimizerFiles, unusable
from megatron.checkpointing.megads.places import LAYOUTS, SEPARATE, Place, Sharding
from megatron.checkpointing.pickles import Pickles
from megatron.checkpointing.source import EMBEDDING, MASTER, Source, logical_tensors
from megatron.config import precision_fields
from megatron.config.conversion import Target
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.slices import Reader, Slice


class MegatronCheckpoint(Source):
    def __init__(self, path: Path, qkv_layout: str | None = None, true_vocab_size: int | None = None) -> None:
        self.folder = find_save(path) or path
        self._save = save = Save(self.folder)
        self.format = f"Megatron-DeepSpeed ({save.kind}, TP {save.tp}, PP {save.pp}, iteration {save.iteration})"
        self.notes = []
        self.iteration = save.iteration
        self.hf_files = hf_files.find(self.folder / hf_files.FOLDER)
        self.tokenizer = hf_files.stored_tokenizer(saved_args.tokenizer_config(save.args), self.hf_files)

        first = save.shards[0]
        if EMBEDDING not in first:
            raise UsageError(f"{self.folder} lacks {EMBEDDING}")
        padded = first[EMBEDDING].shape[0] * save.tp
        config = saved_args.model_config(save.args, self._vocab_size(true_vocab_size, padded))
        self.config = replace(config, **precision_fields(first[EMBEDDING].get().dtype))
        splits_positions = "position_embeddings.local_embeddings.weight" in first
        splits_experts = getattr(save.args, "enable_expert_tensor_parallelism", False)
        layout = self._layout(qkv_layout)
        self._sharding = Sharding(self.config, save.tp, layout, padded, splits_positions, splits_experts)
        self._sharding.check()
        places = [self._sharding.place(part) for part in logical_tensors(self.config).values()]
        shapes = {place.key: place.shape for place in places if place.expert is None}
        for rank, shard in enumerate(save.shards):
            check_shard(shard, shapes, f"TP rank {rank} of {self.folder}")
        self._experts = ExpertFiles(save, self._sharding, places)
        self.notes += saved_args.routing_notes(self.config)
        # The export that is laid out like this one. The releases that read the oldest layouts convert them on loading.
        is_new = self._sharding.layout == "concatenated" and save.version >= 2
        stages = 1 if self.config.has_experts else save.pp
        self.target = Target(save.tp, stages, "concatenated" if is_new else "interleaved")
        self.rotary_fault = saved_args.rotary_fault(save)
        try:
            self.training = run_state.training(save, padded - (self.config.vocab_size or padded))
        except (KeyError, TypeError) as error:  # which must not keep anyone from the weights
            self.notes.append(f"only its weights can be used: the state of its run is incomplete ({error!r})")

    def _vocab_size(self, given: int | None, padded: int) -> int:
        """The size that the user gave, or else the one that Lockstep recorded, the tokenizer's or the padded one."""
        size = getattr(self._save.args, "true_vocab_size", None) if given is None else given
        if size is not None:
            if not 0 < size <= padded:
                raise UsageError(f"the vocabulary cannot be {size} words; give a --true-vocab-size from 1 to {padded}")
            if given:  # a size that Lockstep recorded fits the tokenizer that it stored
                self._settle_tokenizer(size, padded)
            return size
        words = self._settle_tokenizer(padded, padded)
        if not words:
            self.notes.append(
                f"the run's tokenizer was not found, so all {padded} rows of the padded vocabulary are kept; "
                "convert with --true-vocab-size to drop the padding"
            )
        return words or padded

    def _settle_tokenizer(self, limit: int, padded: int) -> int | None:
        """The size of the run's tokenizer. One that does not fit the model is dropped, and then the result is None.

        The saved path may be relative, and now lead to another tokenizer.
        """
        if not self.tokenizer:
            return None
        kind, fewest = self.tokenizer.tokenizer_type, 1
        path = self.tokenizer.vocab_file if kind == "GPT2BPETokenizer" else self.tokenizer.tokenizer_model
        has_files = kind not in ("NullTokenizer", "ByteTokenizer")
        name = f"the tokenizer at {Path(str(path)).absolute()}" if has_files else kind
        if has_files and not self.hf_files:
            fewest = padded - getattr(self._save.args, "make_vocab_size_divisible_by", 128) * self._save.tp + 1
        try:
            words = build_tokenizer(self.tokenizer).vocab_size
        except UsageError as error:
            problem = str(error)
        else:
            if fewest <= words <= limit:
                if has_files:
                    self.notes.append(f"{name} is used: it has {words} words, for {padded} padded rows")
                return words
            if words > limit:
                problem = f"it has {words} words, more than the model's {limit}"
            else:
                problem = f"it has {words} words, which the run would not pad to {padded} rows"
        self.notes.append(f"{name} is left out: {problem}")
        self.tokenizer, self.hf_files = None, {}
        return None

    def _layout(self, given: str | None) -> str:
        found, clue = saved_args.qkv_layout(self._save)
        if given and (given not in LAYOUTS or found == SEPARATE):
            allowed = "this checkpoint's keys leave no choice" if found == SEPARATE else f"use one of {list(LAYOUTS)}"
            raise UsageError(f"the QKV layout cannot be {given!r}: {allowed}")
        self.notes.insert(0, f"QKV layout: {given}, as you asked" if given else f"QKV layout: {found}, because {clue}")
        return given or found

    def verify_weights(self, ranks: Group) -> None:
        """An expert's files are left to the rank that reads them."""
        self._save.pickles.verify(ranks)

    def verify_all_weights(self) -> None:
        super().verify_all_weights()
        self._experts.verify()

    def read(self, part: Slice) -> Tensor:
        place = self._sharding.place(part)
        if place.expert is None:
            return _gather(part, place, self._save.shards, self._save.pickles)
        return _gather(part, place, self._experts.shards(place.expert), self._experts.pickles)

    @cached_property
    def _optimizer(self) -> OptimizerFiles:
        """Its files are left closed for those who want only the weights."""
        return OptimizerFiles(self._save, self._sharding)

    def optimizer_state(self) -> Mapping[str, Any] | None:
        if not (self.training and self._optimizer.exists):
            return None
        try:
            return run_state.optimizer(self._optimizer)
        except (KeyError, TypeError) as error:
            raise unusable(self.folder, f"its settings or its loss scaler are incomplete ({error!r})") from error

    def _parts_with(self, kind: str) -> list[Slice]:
        shards, parts = self._optimizer.shards.get(kind, [{}]), logical_tensors(self.config).values()
        return [part for part in parts if all(self._sharding.place(part).key in shard for shard in shards)]

    def moments(self) -> Mapping[str, Collection[str]]:
        kinds = [kind for kind in self._optimizer.shards if kind != MASTER]
        return {kind: {part.name for part in self._parts_with(kind)} for kind in kinds}

    def reader(self, kind: str) -> Reader:
        return partial(self._read_state, kind)

    def _read_state(self, kind: str, part: Slice) -> Tensor:
        place, shards = self._sharding.place(part), self._optimizer.shards.get(kind, [{}])
        if kind == MASTER and place.key not in shards[0]:
            return self.read(part)
        return _gather(part, place, shards, self._save.pickles)

    def verify_state(self, ranks: Group) -> None:
        """A master rounds to its weight, which shows that the state lies where it was taken to lie."""
        parts = self._parts_with(MASTER)  # which opens the optimizer's files, so that they are checked too
        self.verify_weights(ranks)
        misplaced = None
        with folders.together(ranks, "the checkpoint cannot be used"):
            misplaced = next((part.name for part in parts[ranks.rank :: ranks.size] if not self._rounds(part)), None)
        for name in ranks.gather_objects(misplaced):
            if name:
                raise unusable(self.folder, f"what should be the fp32 master of {name} differs from that weight")

    def _rounds(self, whole: Slice) -> bool:
        length = -(-len(whole.span) // self._save.tp)  # about a TP rank's share at a time
        for start in whole.span[::length]:
            part = replace(whole, span=whole.span[start : start + length])
            weight, master = self.read(part), self._read_state(MASTER, part)
            limits = torch.finfo(weight.dtype)
            if not torch.allclose(weight.float(), master.float(), limits.eps, limits.tiny, equal_nan=True):
                return False
        return True


def _gather(part: Slice, place: Place, shards: list[Shard], pickles: Pickles) -> Tensor:
    pieces = []
    for rank, shard in enumerate(shards if place.sharded else shards[:1]):
        first = rank * len(place.rows)
        rows = place.rows[max(0, part.span.start - first) : max(0, part.span.stop - first)]
        if len(rows):
            stored = shard[place.key].get().detach()
            pieces.append(stored.index_select(part.dim, rows))
            pickles.count(stored.nbytes)
    return torch.cat(pieces, part.dim) if len(pieces) > 1 else pieces[0]
