"""What all layers of one forward pass share. The outermost module works it out, once."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels import Dropout, Mask
from megatron.kernels.dropout import derive_seed
from megatron.kernels.opaque import Kernel
from megatron.kernels.transfer import to_device
from megatron.model.cache import Past, past_length
from megatron.model.kernel import BoundAttention
from megatron.model.masks import checked_positions, counted_positions, read_mask
from megatron.model.rotary import Rotation
from megatron.parallel.group import spans
from megatron.parallel.mesh import Mesh
from megatron.parallel.sequence.cut import Cut, chunk_lengths


@dataclass(frozen=True)
class Call:
    """A caller's arguments, beside the tokens themselves."""

    attention_mask: Tensor | Mask | None
    position_ids: Tensor | None
    past: Past | None  # any one layer's
    get_present: bool
    inference_params: Any = None
    rotary_pos_emb: Tensor | Sequence[Tensor] | None = None
    # What the ranks of a sample would otherwise have to tell each other, which on a GPU makes the host wait.
    sequence_length: int | None = None  # of all ranks' new tokens, which `Mesh.split` has cut
    dropout_seed: int | None = None


class Context:
    def __init__(
        self, module: Any, call: Call, batch: int, device: torch.device, sp_cut: Cut, tp_cut: Cut | None
    ) -> None:
        self.config: ModelConfig = module.config
        self.mesh: Mesh = module.mesh
        self.device = device
        self.get_present, self.inference_params = call.get_present, call.inference_params
        self.sp_cut, self.sp_lengths = sp_cut, sp_cut.lengths  # the new tokens, over the Ulysses ranks
        # Under Megatron's sequence parallelism, this rank's part of them over the TP ranks.
        self.tp_cut, self.tp_lengths = tp_cut, tp_cut.lengths if tp_cut else None
        self.needs_chunking = self.config.ds_sequence_parallel_fpdt
        self.attend: Kernel | None = None  # set within a chunk

        past = past_length(call.past)
        if call.inference_params is not None:
            if call.past is not None or call.get_present:
                raise UsageError("inference_params is a cache of its own; use it or layer_past and get_present")
            past = call.inference_params.sequence_len_offset
        self.past_length, new = past, sum(self.sp_lengths)
        self.mask: Mask = read_mask(call.attention_mask, self.config, batch, past, new, device)
        # The positions stay on the host if they come from there, so that they can be checked without waiting.
        if call.position_ids is None:
            self.positions = sp_cut.part(counted_positions(self.mask, past, new).T, self.mesh.sp_rank).T
        else:
            self.positions = checked_positions(call.position_ids, batch, self.sp_lengths[self.mesh.sp_rank])
        self.rotation = None
        if call.rotary_pos_emb is not None:
            self.rotation = _given_rotation(call.rotary_pos_emb, self.positions, self.config, device)
        elif self.config.use_rotary_position_embeddings:
            self.rotation = Rotation.at(to_device(self.positions, device), self.config)

        # Every mask of the pass derives from this seed, so a recomputed layer draws its masks again.
        rates = self.config.hidden_dropout, self.config.attention_dropout, self.config.embedding_dropout
        self.seed = None
        if module.training and any(rates):
            self.seed = self.mesh.draw_seed() if call.dropout_seed is None else call.dropout_seed

    @classmethod
    def for_hidden(cls, module: Any, call: Call, hidden: Tensor) -> "Context":
        config, mesh = module.config, module.mesh
        if hidden.dim() != 3 or hidden.size(2) != config.hidden_size:
            raise UsageError(f"hidden_states has shape {list(hidden.shape)}, not [s, b, {config.hidden_size}]")
        cuts = mesh.find_cuts(len(hidden), config.chunk_size, config.sequence_parallel)
        return cls(module, call, hidden.size(1), hidden.device, *cuts)

    @classmethod
    def for_ids(cls, module: Any, call: Call, ids: Tensor) -> "Context":
        config, mesh = module.config, module.mesh
        if ids.dim() != 2:
            raise UsageError(f"input_ids has shape {list(ids.shape)}, not [b, s]")
        if call.sequence_length is None:
            sp_cut, _ = mesh.find_cuts(ids.size(1), config.chunk_size, sequence_parallel=False)
        else:
            sp_cut = Cut.even(chunk_lengths(call.sequence_length, config.chunk_size), mesh.sp)
        if ids.size(1) != sp_cut.lengths[mesh.sp_rank]:
            raise UsageError(
                f"input_ids has {ids.size(1)} tokens, but this rank's part of sequence_length={call.sequence_length} "
                f"is {sp_cut.lengths[mesh.sp_rank]}; cut the sequence with mesh.split"
            )
        tp_cut = Cut.even(sp_cut.held_by(mesh.sp_rank), mesh.tp) if config.sequence_parallel and mesh.tp > 1 else None
        device = next(module.parameters(), ids).device  # a replica of torch's DataParallel lists no parameters
        return cls(module, call, len(ids), device, sp_cut, tp_cut)

    @property
    def hidden_pieces(self) -> list[int]:
        """How many tokens of each chunk this rank's hidden states hold."""
        return self.tp_cut.held_by(self.mesh.tp_rank) if self.tp_cut else self.sp_cut.held_by(self.mesh.sp_rank)

    @property
    def is_chunk(self) -> bool:
        return self.attend is not None

    @property
    def has_cache(self) -> bool:
        """Whether attention has keys to read or to keep. A chunk leaves that to FPDT."""
        return not self.is_chunk and (self.get_present or self.inference_params is not None or self.past_length > 0)

    def by_tp_rank(self, tokens: Tensor) -> Tensor:
        """This Ulysses rank's tokens in the order in which gathering the TP ranks' hidden states gives them."""
        return self.tp_cut.by_rank(tokens) if self.tp_cut else tokens

    def in_order(self, tokens: Tensor) -> Tensor:
        return self.tp_cut.in_order(tokens) if self.tp_cut else tokens

    def chunk(self, index: int, attend: Kernel | None = None) -> "Context":
        """The context in which one of FPDT's chunks is an ordinary sequence, but for its attention."""
        chunk = copy.copy(self)
        chunk.needs_chunking, chunk.attend, chunk.get_present = False, attend, False
        chunk.sp_lengths = list(self.sp_cut.pieces[index])
        chunk.tp_lengths = list(self.tp_cut.pieces[index]) if self.tp_cut else None
        chunk.seed = None if self.seed is None else derive_seed(self.seed, "chunk", index)
        if self.rotation:
            own = spans(self.sp_cut.held_by(self.mesh.sp_rank))[index]
            chunk.rotation = Rotation(*(table[own.start : own.stop] for table in self.rotation))
        return chunk

    def kernel(self, attention: Any, heads: range) -> Kernel:
        """What attends for these query heads of a `ParallelAttention`."""
        return self.attend or BoundAttention(
            mask=self.mask.with_window(attention.window).for_heads(heads),
            scale=self.config.score_scale,
            dropout=self.attention_dropout(attention.layer_number, "scores", heads.start),
            backend=self.config.attention_backend,
        )

    def attention_dropout(self, *site: int | str) -> Dropout | None:
        return self._dropout(self.config.attention_dropout, self.mesh.tp_rank, *site)

    def hidden_dropout(self, *site: int | str, rate: float | None = None) -> Dropout | None:
        """TP ranks that hold the same tokens must drop the same features."""
        rate = self.config.hidden_dropout if rate is None else rate
        return self._dropout(rate, self.mesh.tp_rank if self.tp_lengths else 0, *site)

    def drop_hidden(self, hidden: Tensor, *site: int | str, rate: float | None = None) -> Tensor:
        dropout = self.hidden_dropout(*site, rate=rate)
        return dropout(hidden) if dropout else hidden

    def _dropout(self, probability: float, *labels: int | str) -> Dropout | None:
        if self.seed is None or not probability:
            return None
        return Dropout(probability, derive_seed(self.seed, self.mesh.dp_rank, self.mesh.sp_rank, *labels))


def _given_rotation(
    table: Tensor | Sequence[Tensor], positions: Tensor, config: ModelConfig, device: torch.device
) -> Rotation:
    """Megatron's `rotary_pos_emb`: angles, or their (cos, sin), as [positions, 1, 1, channels] with equal halves."""
    cos, sin = (table.float().cos(), table.float().sin()) if isinstance(table, Tensor) else table
    needed = int(positions.max()) + 1 if positions.numel() else 0
    if cos.dim() != 4 or cos.shape[1:3] != (1, 1) or len(cos) < needed or cos.size(3) > config.kv_channels:
        raise UsageError(
            f"rotary_pos_emb has shape {list(cos.shape)}, not [at least {needed}, 1, 1, at most {config.kv_channels}]; "
            "leave it out and set use_rotary_position_embeddings in the config"
        )
    rows = to_device(positions, device).T
    return Rotation(*(to_device(part, device)[rows, 0, :, : part.size(3) // 2].float() for part in (cos, sin)))
