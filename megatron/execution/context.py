"""The context: everything that a layer needs to know about a forward pass, beside its hidden states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.execution.balance import Routing
from megatron.kernels import Dropout, Mask
from megatron.kernels.bound import KernelForHeads
from megatron.kernels.dropout import derive_seed
from megatron.parallel.adapters import SPLIT_SITES, WHOLE_SITES, Dropouts
from megatron.parallel.group import spans
from megatron.parallel.mesh import Mesh
from megatron.parallel.sequence.cut import Cut

Past = Sequence[Tensor]  # a layer's key and value, each [tokens, b, this rank's K/V heads, d], or `()` for no cache


class Rotation(NamedTuple):
    """Rotary angles. They are made for each pass and never stored in a module, so casting a model cannot round them."""

    cos: Tensor  # [s, b or 1, 1, rotating channels / 2], fp32
    sin: Tensor

    def rows(self, tokens: slice, device: torch.device) -> "Rotation":
        return Rotation(*(table[tokens].to(device, non_blocking=True) for table in self))


@dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """The outermost module builds it once for each call; see `megatron.model.call`."""

    config: ModelConfig
    mesh: Mesh
    device: torch.device

    mask: Mask  # over the whole sequence, on all ranks
    positions: Tensor  # [b or 1, this rank's tokens]
    rotation: Rotation | None  # on the host if FPDT offloads it; `chunk` then fetches a chunk's rows
    local_rotation: Rotation | None = None  # for the layers with a window, if theirs is another
    seed: int | None  # every dropout mask derives from it, so that a recomputed layer draws the same masks

    # How the new tokens are cut over the ranks that share the sequence, and how many each rank holds.
    sp_cut: Cut
    sp_lengths: Sequence[int]
    # Under Megatron's sequence parallelism, the same for this rank's part of them over the TP ranks.
    tp_cut: Cut | None
    tp_lengths: Sequence[int] | None

    routing: Routing | None = None  # None for a model, or within a layer, without experts

    past_length: int
    get_present: bool
    inference_params: Any  # Megatron's InferenceParams, of whichever package, or None

    # The execution fills in the rest for one layer. The steps then have no need of the layer's number, and so one
    # compiled graph serves all layers.
    kernel_for_heads: KernelForHeads | None = None
    branch_dropouts: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    adapter_dropouts: Dropouts = field(default_factory=dict)
    is_chunk: bool = False

    @property
    def adapter_options(self) -> dict[str, Dropouts]:
        """Keywords for the linear layers. A user's module in their place gets none without LoRA dropout."""
        return {"dropouts": self.adapter_dropouts} if self.adapter_dropouts else {}

    @property
    def mlp_options(self) -> dict[str, Any]:
        """Keywords for a layer's MLP or its experts."""
        return self.adapter_options if self.routing is None else {**self.adapter_options, "routing": self.routing}

    @property
    def has_cache(self) -> bool:
        """Whether attention has earlier keys to read, or new ones to keep. A chunk leaves that to FPDT."""
        return not self.is_chunk and (self.get_present or self.inference_params is not None or self.past_length > 0)

    @property
    def own_chunk_lengths(self) -> list[int]:
        """How many tokens of each of FPDT's chunks this rank's hidden states hold."""
        if self.tp_cut:
            return self.tp_cut.held_by(self.mesh.tp_rank)
        return self.sp_cut.held_by(self.mesh.sequence_rank)

    @property
    def ulysses_lengths(self) -> Sequence[int]:
        """Those of `sp_lengths` that belong to this rank's Ulysses group."""
        return self.mesh.ulysses_lengths(self.sp_lengths)

    @property
    def chunk_count(self) -> int:
        return len(self.sp_cut.pieces)

    def chunk_tp_lengths(self, index: int) -> list[int] | None:
        return list(self.tp_cut.pieces[index]) if self.tp_cut else None

    def by_tp_rank(self, tokens: Tensor) -> Tensor:
        """This rank's tokens in the order in which gathering the TP ranks' hidden states gives them."""
        return self.tp_cut.by_rank(tokens) if self.tp_cut else tokens

    def in_order(self, tokens: Tensor) -> Tensor:
        """The inverse of `by_tp_rank`."""
        return self.tp_cut.in_order(tokens) if self.tp_cut else tokens

    def chunk(self, index: int) -> "Context":
        """The context of one of FPDT's chunks, which the first and the last step treat as a whole sequence."""
        own = spans(self.sp_cut.held_by(self.mesh.sequence_rank))[index]
        tokens = slice(own.start, own.stop)
        return replace(
            self,
            is_chunk=True,
            positions=self.positions[:, tokens],
            rotation=self.rotation.rows(tokens, self.device) if self.rotation else None,
            local_rotation=self.local_rotation.rows(tokens, self.device) if self.local_rotation else None,
            seed=None if self.seed is None else derive_seed(self.seed, "chunk", index),
            sp_lengths=list(self.sp_cut.pieces[index]),
            tp_lengths=self.chunk_tp_lengths(index),
            routing=self.routing and self.routing.of_chunk(index, spans(self.own_chunk_lengths)[index]),
            get_present=False,
        )

    def rotation_of(self, layer_index: int) -> Rotation | None:
        if layer_index in (self.config.layers_without_rotary or ()):
            return None
        return self.local_rotation if self.local_rotation and self.config.window(layer_index) else self.rotation

    def drop(self, update: Tensor, branch: str) -> Tensor:
        """Hidden dropout on the output of the layer's "attention" or "mlp" branch."""
        return self.branch_dropouts[branch](update) if self.branch_dropouts else update

    def attention_dropout(self, *site: int | str) -> Dropout | None:
        return self._dropout(self.config.attention_dropout, self.mesh.tp_rank, *site)

    def hidden_dropout(self, *site: int | str, rate: float | None = None) -> Dropout | None:
        """TP ranks that hold the same tokens must drop the same features."""
        rate = self.config.hidden_dropout if rate is None else rate
        return self._dropout(rate, self.mesh.tp_rank if self.tp_lengths else 0, *site)

    def dropouts_for_adapters(self, layer_number: int) -> dict[str, Dropout]:
        rate = self.config.lora_dropout
        if not rate:
            return {}
        dropouts = {site: self.hidden_dropout(layer_number, site, rate=rate) for site in WHOLE_SITES}
        dropouts |= {site: self._dropout(rate, self.mesh.tp_rank, layer_number, site) for site in SPLIT_SITES}
        return {site: dropout for site, dropout in dropouts.items() if dropout}

    def _dropout(self, probability: float, *labels: int | str) -> Dropout | None:
        if self.seed is None or not probability:
            return None
        return Dropout(probability, derive_seed(self.seed, self.mesh.dp_rank, self.mesh.sequence_rank, *labels))
