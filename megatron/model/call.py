"""Reads a caller's arguments, checks them, and builds the context of a forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution import offload
from megatron.execution.balance import BalanceGroups
from megatron.execution.cache import past_length
from megatron.execution.context import Context, Past, Rotation
from megatron.kernels import Mask
from megatron.kernels.transfer import to_device
from megatron.model.balance import routing_for
from megatron.model.masks import checked_positions, counted_positions, read_mask
from megatron.model.rotary import given_rotation, local_rotation_at, rotation_at
from megatron.model.router import is_random
from megatron.parallel.group import Group, spans
from megatron.parallel.mesh import Mesh
from megatron.parallel.sequence.cut import Cut


class CalledModule(Protocol):
    config: ModelConfig
    mesh: Mesh
    training: bool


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
    rotary_lengths: Tensor | None = None  # for LongRoPE: each token's sequence's length, shaped like the positions
    balance_groups: BalanceGroups | None = None


def context_for_hidden(module: CalledModule, call: Call, hidden: Tensor) -> Context:
    """For a call with hidden states, [s, b, h]."""
    config = module.config
    if hidden.dim() != 3 or hidden.size(2) != config.hidden_size:
        raise UsageError(f"hidden_states has shape {list(hidden.shape)}, not [s, b, {config.hidden_size}]")
    sp_cut, tp_cut = module.mesh.find_cuts(len(hidden), config.chunk_size, config.sequence_parallel)
    return _build_context(module, call, hidden.size(1), hidden.device, sp_cut, tp_cut)


def context_for_ids(module: CalledModule, call: Call, ids: Tensor, device: torch.device) -> Context:
    """For a call with token ids, [b, s]. `device` is the module's; the ids may lie on the host."""
    config, mesh = module.config, module.mesh
    if ids.dim() != 2:
        raise UsageError(f"input_ids has shape {list(ids.shape)}, not [b, s]")
    if call.sequence_length is None:
        sp_cut, _ = mesh.find_cuts(ids.size(1), config.chunk_size, sequence_parallel=False)
    else:
        sp_cut = mesh.cut(call.sequence_length, config.chunk_size)
    if ids.size(1) != sp_cut.lengths[mesh.sequence_rank]:
        raise UsageError(
            f"input_ids has {ids.size(1)} tokens, but this rank's part of sequence_length={call.sequence_length} "
            f"is {sp_cut.lengths[mesh.sequence_rank]}; cut the sequence with mesh.split"
        )
    tp_cut = Cut.even(sp_cut.held_by(mesh.sequence_rank), mesh.tp) if config.sequence_parallel and mesh.tp > 1 else None
    return _build_context(module, call, len(ids), device, sp_cut, tp_cut)


def _build_context(
    module: CalledModule, call: Call, batch: int, device: torch.device, sp_cut: Cut, tp_cut: Cut | None
) -> Context:
    config, mesh, sp_lengths = module.config, module.mesh, sp_cut.lengths
    if config.has_experts and config.chunk_size and mesh.ep > 1:
        # Expert-parallel ranks exchange tokens in every chunk, so one with a shorter sequence adds empty chunks.
        chunks = max(mesh.ep_group.gather_ints(len(sp_cut.pieces)))
        sp_cut, tp_cut = sp_cut.with_chunks(chunks), tp_cut and tp_cut.with_chunks(chunks)
    past, new = _cached_tokens(call), sum(sp_lengths)
    mask = read_mask(call.attention_mask, config, batch, past, new, device)
    # The positions stay on the host if they come from there, so that they can be checked without waiting for a GPU.
    if call.position_ids is None:
        all_positions = counted_positions(mask, past, new)
        positions = sp_cut.part(all_positions.T, mesh.sequence_rank).T
    else:
        all_positions = None
        positions = checked_positions(call.position_ids, batch, sp_lengths[mesh.sequence_rank])
    if config.rope_scaling == "longrope":
        call = replace(call, rotary_lengths=_rotary_lengths(call, positions, all_positions, mesh.sequence_group))
    rotation, local_rotation = _rotations(call, positions, config, device, sp_cut.held_by(mesh.sequence_rank))
    context = Context(
        config=config,
        mesh=mesh,
        device=device,
        mask=mask,
        positions=positions,
        rotation=rotation,
        local_rotation=local_rotation,
        seed=_dropout_seed(module, call),
        sp_cut=sp_cut,
        sp_lengths=sp_lengths,
        tp_cut=tp_cut,
        tp_lengths=tp_cut.lengths if tp_cut else None,
        past_length=past,
        get_present=call.get_present,
        inference_params=call.inference_params,
    )
    if not config.has_experts:
        return context
    seed = _shared_seed(module, call) if is_random(config) else None
    return replace(context, routing=routing_for(context, batch, call.balance_groups, seed))


def _cached_tokens(call: Call) -> int:
    if call.inference_params is None:
        return past_length(call.past)
    if call.past is not None or call.get_present:
        raise UsageError("inference_params is a cache of its own; use it or layer_past and get_present")
    return call.inference_params.sequence_len_offset


def _rotary_lengths(call: Call, positions: Tensor, all_positions: Tensor | None, ranks: Group) -> Tensor:
    """[b or 1, this rank's tokens]. Without the caller's word it is the whole batch's length, as in transformers."""
    if call.rotary_lengths is not None:
        if call.rotary_lengths.shape != positions.shape:
            raise UsageError(
                f"rotary_lengths has shape {list(call.rotary_lengths.shape)}, but the positions have "
                f"{list(positions.shape)}"
            )
        return call.rotary_lengths
    known = positions if all_positions is None else all_positions
    length = known.max() + 1 if known.numel() else known.new_zeros(())
    if all_positions is None and ranks.size > 1:
        length = known.new_tensor(max(ranks.gather_ints(int(length))))
    return length.expand(positions.shape)


def _rotations(
    call: Call, positions: Tensor, config: ModelConfig, device: torch.device, chunks: Sequence[int]
) -> tuple[Rotation | None, Rotation | None]:
    """The layers' rotation, and that of the layers with a window if theirs is another."""
    if call.rotary_pos_emb is not None:
        return given_rotation(call.rotary_pos_emb, positions, config, device), None
    if not config.use_rotary_position_embeddings:
        return None, None

    def main(tokens: slice) -> Rotation:
        lengths = None if call.rotary_lengths is None else call.rotary_lengths[:, tokens]
        return rotation_at(to_device(positions[:, tokens], device), config, lengths)

    def local(tokens: slice) -> Rotation:
        return local_rotation_at(to_device(positions[:, tokens], device), config)

    def table(rows: Callable[[slice], Rotation]) -> Rotation:
        """An offloaded table is computed on the device, a chunk at a time, so that offloading changes no bit."""
        if not config.ds_sequence_parallel_fpdt_offloading or len(chunks) == 1:
            return rows(slice(None))
        parts = (rows(slice(span.start, span.stop)) for span in spans(chunks))
        return Rotation(*offload.join_on_host(parts, sum(chunks)))

    return table(main), table(local) if config.local_rotary_base else None


def _dropout_seed(module: CalledModule, call: Call) -> int | None:
    config = module.config
    rates = config.hidden_dropout, config.attention_dropout, config.embedding_dropout, config.lora_dropout
    if not module.training or not any(rates):
        return None
    return _shared_seed(module, call)


def _shared_seed(module: CalledModule, call: Call) -> int:
    return module.mesh.draw_seed() if call.dropout_seed is None else call.dropout_seed
