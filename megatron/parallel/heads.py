"""Which attention heads each rank computes. Nothing needs to divide."""

from itertools import groupby
from typing import NamedTuple

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.parallel.group import even_lengths, spans


class Run(NamedTuple):
    """Query heads of which every K/V head has equally many, as kernels require."""

    heads: range  # in the whole model
    queries: tuple[slice, ...]  # indexes them in a rank's [s, b, heads, ...] tensor
    key_values: tuple[slice, ...]


class Heads(NamedTuple):
    """Some query heads, and the K/V heads that they read."""

    queries: range
    group_size: int  # query heads for each K/V head in the whole model

    @property
    def key_values(self) -> range:
        first = self.queries.start // self.group_size
        return range(first, (self.queries.stop - 1) // self.group_size + 1 if self.queries else first)

    @property
    def owned_key_values(self) -> range:
        """The K/V heads whose first query is here. Each has exactly one such owner."""
        return range(-(-self.queries.start // self.group_size), -(-self.queries.stop // self.group_size))

    def split(self, parts: int) -> list["Heads"]:
        """Even shares of the queries. Neighbours may read the same K/V head, and a share may be empty."""
        shares = spans(even_lengths(len(self.queries), parts))
        return [Heads(self.queries[share.start : share.stop], self.group_size) for share in shares]

    def runs(self) -> list[Run]:
        """One run, unless Ulysses has cut through a K/V group."""
        readers = [len(list(group)) for _, group in groupby(head // self.group_size for head in self.queries)]
        counts = [list(run) for _, run in groupby(readers)] or [[]]
        places = zip(spans([sum(run) for run in counts]), spans([len(run) for run in counts]), strict=True)
        return [Run(self.queries[ours.start : ours.stop], _index(ours), _index(theirs)) for ours, theirs in places]


def _index(heads: range) -> tuple[slice, ...]:
    return slice(None), slice(None), slice(heads.start, heads.stop)


def tensor_parallel_heads(config: ModelConfig, tp: int, sp: int) -> list[Heads]:
    """Whole K/V groups for each TP rank. With more ranks than groups, ranks share one and split its queries."""
    queries, groups = config.num_attention_heads, config.num_key_value_heads
    if tp * sp > queries:
        raise UsageError(
            f"--tensor-model-parallel-size {tp} x --ds-sequence-parallel-size {sp} is more ranks than "
            f"--num-attention-heads {queries}; lower one, and the ranks left over become data parallel"
        )
    size = queries // groups
    if tp <= groups:
        lengths = [size * count for count in even_lengths(groups, tp)]
    else:
        lengths = [length for ranks in even_lengths(tp, groups) for length in even_lengths(size, ranks)]
    return [Heads(span, size) for span in spans(lengths)]


def key_value_heads_by_rank(config: ModelConfig, tp: int, sp: int) -> list[range]:
    """The K/V heads in each rank's cache, in the order of the mesh's ranks."""
    shares = [heads.split(sp) for heads in tensor_parallel_heads(config, tp, sp)]
    return [shares[tp_rank][sp_rank].key_values for sp_rank in range(sp) for tp_rank in range(tp)]
