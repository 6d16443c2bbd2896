"""What all layers of one forward pass share. The outermost module works it out, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels import Dropout, Mask
from megatron.kernels.dropout import derive_seed
from megatron.model.cache import Past, past_length
from megatron.model.masks import read_mask, read_positions
from megatron.model.rotary import Rotation
from megatron.parallel.group import even_lengths, spans
from megatron.parallel.mesh import Mesh


@dataclass(frozen=True)
class Call:
    """A caller's arguments, beside the tokens themselves."""

    attention_mask: Tensor | None
    position_ids: Tensor | None
    past: Past | None  # any one layer's
    get_present: bool
    inference_params: Any = None
    rotary_pos_emb: Tensor | Sequence[Tensor] | None = None


class Context:
    def __init__(
        self, module: Any, call: Call, batch: int, tokens: int, device: torch.device, tp_lengths: list[int] | None
    ) -> None:
        self.config: ModelConfig = module.config
        self.mesh: Mesh = module.mesh
        self.get_present, self.inference_params = call.get_present, call.inference_params
        self.tp_lengths = tp_lengths  # tokens on each TP rank, under Megatron's sequence parallelism
        self.sp_lengths = self.mesh.sp_group.gather_ints(tokens)  # tokens on each Ulysses rank

        past = past_length(call.past)
        if call.inference_params is not None:
            if call.past is not None or call.get_present:
                raise UsageError("inference_params is a cache of its own; use it or layer_past and get_present")
            past = call.inference_params.sequence_len_offset
        own = spans([past, *self.sp_lengths])[1 + self.mesh.sp_rank]
        self.mask: Mask = read_mask(call.attention_mask, self.config, batch, past, sum(self.sp_lengths), device)
        self.positions = read_positions(call.position_ids, self.mask, batch, own, device)
        self.rotation = None
        if call.rotary_pos_emb is not None:
            self.rotation = _given_rotation(call.rotary_pos_emb, self.positions, self.config)
        elif self.config.use_rotary_position_embeddings:
            self.rotation = Rotation.at(self.positions, self.config)

        # Every mask of the pass derives from this seed, so a recomputed layer draws its masks again.
        has_dropout = module.training and (self.config.hidden_dropout or self.config.attention_dropout)
        self.seed = self.mesh.draw_seed() if has_dropout else None

    @classmethod
    def for_hidden(cls, module: Any, call: Call, hidden: Tensor) -> "Context":
        config, mesh = module.config, module.mesh
        if hidden.dim() != 3 or hidden.size(2) != config.hidden_size:
            raise UsageError(f"hidden_states has shape {list(hidden.shape)}, not [s, b, {config.hidden_size}]")
        lengths = mesh.tp_group.gather_ints(len(hidden)) if config.sequence_parallel and mesh.tp > 1 else None
        return cls(module, call, hidden.size(1), sum(lengths or [len(hidden)]), hidden.device, lengths)

    @classmethod
    def for_ids(cls, module: Any, call: Call, ids: Tensor) -> "Context":
        config, mesh = module.config, module.mesh
        if ids.dim() != 2:
            raise UsageError(f"input_ids has shape {list(ids.shape)}, not [b, s]")
        batch, tokens = ids.shape
        lengths = even_lengths(tokens, mesh.tp) if config.sequence_parallel and mesh.tp > 1 else None
        return cls(module, call, batch, tokens, ids.device, lengths)

    def attention_dropout(self, *site: int | str) -> Dropout | None:
        return self._dropout(self.config.attention_dropout, self.mesh.tp_rank, *site)

    def drop_hidden(self, hidden: Tensor, *site: int | str) -> Tensor:
        """TP ranks that hold the same tokens must drop the same features."""
        dropout = self._dropout(self.config.hidden_dropout, self.mesh.tp_rank if self.tp_lengths else 0, *site)
        return dropout(hidden) if dropout else hidden

    def _dropout(self, probability: float, *labels: int | str) -> Dropout | None:
        if self.seed is None or not probability:
            return None
        return Dropout(probability, derive_seed(self.seed, self.mesh.dp_rank, self.mesh.sp_rank, *labels))


def _given_rotation(table: Tensor | Sequence[Tensor], positions: Tensor, config: ModelConfig) -> Rotation:
    """Megatron's `rotary_pos_emb`: angles, or their (cos, sin), as [positions, 1, 1, channels] with equal halves."""
    cos, sin = (table.float().cos(), table.float().sin()) if isinstance(table, Tensor) else table
    needed = int(positions.max()) + 1 if positions.numel() else 0
    if cos.dim() != 4 or cos.shape[1:3] != (1, 1) or len(cos) < needed or cos.size(3) > config.kv_channels:
        raise UsageError(
            f"rotary_pos_emb has shape {list(cos.shape)}, not [at least {needed}, 1, 1, at most {config.kv_channels}]; "
            "leave it out and set use_rotary_position_embeddings in the config"
        )
    return Rotation(*(part.to(positions.device)[positions.T, 0, :, : part.size(3) // 2].float() for part in (cos, sin)))
