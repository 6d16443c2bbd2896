"""`init_sequence_parallel`, and the forward pass that it puts around a model's own."""

import inspect
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from megatron.any_model import interface
from megatron.any_model.batch import PLAIN, Batch
from megatron.any_model.probe import find_obstacles
from megatron.errors import UsageError
from megatron.kernels import Dropout, Mask
from megatron.kernels.bound import Kernel
from megatron.kernels.loss import IGNORED
from megatron.parallel import collectives
from megatron.parallel.checksum import checksum
from megatron.parallel.heads import Heads
from megatron.parallel.mesh import Mesh
from megatron.parallel.sequence.choice import choose_strategy
from megatron.parallel.sequence.cut import Cut
from megatron.parallel.sequence.ring import attention_kernel

Model = TypeVar("Model", bound=nn.Module)

_REFUSED_SETTINGS = {
    "output_router_logits": "the router's balance loss mixes tokens outside attention",
    "output_attentions": "no rank has the attention weights",
    "output_hidden_states": "no rank has all tokens' hidden states",
    "layerdrop": "the ranks would skip different layers",
    "decoder_layerdrop": "the ranks would skip different layers",
}


def init_sequence_parallel(model: Model, mesh: Mesh) -> Model:
    """Makes a transformers causal model, or peft's wrapper of one, split each sequence over the mesh's sp x cp ranks.

    All ranks call this together. The model is changed in place and returned, unless it is refused.
    """
    if mesh.tp > 1 or mesh.pp > 1 or mesh.ep > 1:
        raise UsageError(
            "init_sequence_parallel keeps the weights whole, so it takes sp and cp, "
            f"not tp={mesh.tp}, pp={mesh.pp}, ep={mesh.ep}"
        )
    decoder = find_decoder(model)
    if find_split_forward(decoder):
        raise UsageError("init_sequence_parallel has already been called on this model")
    _check_settings(decoder)
    interface.register()
    by_rank = mesh.world.gather_objects(find_obstacles(decoder, mesh.sp))
    obstacles = {kind: reason for found in by_rank for kind, reason in found.items()}
    if PLAIN in obstacles:
        raise UsageError(f"{type(decoder).__name__} cannot be sequence parallel: {obstacles[PLAIN]}")
    decoder.set_attn_implementation(interface.IMPLEMENTATION)
    # Hooks would not do, because peft calls `forward` itself.
    decoder.forward = SplitForward(decoder, mesh, obstacles)
    decoder.generate = _refuse_generation
    return model


def find_decoder(model: nn.Module) -> Any:
    """The transformers model, which may be inside a wrapper."""
    decoder = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if decoder is None or not decoder.can_generate() or decoder.config.is_encoder_decoder:
        raise UsageError(f"{type(model).__name__} is not a causal language model; load one with AutoModelForCausalLM")
    return decoder


def find_split_forward(model: nn.Module) -> "SplitForward | None":
    """accelerate wraps it for mixed precision."""
    forward = inspect.unwrap(find_decoder(model).forward)
    return forward if isinstance(forward, SplitForward) else None


class SplitForward:
    """Takes the whole batch on every rank, and runs the model's own forward on this rank's tokens."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, obstacles: dict[str, str]) -> None:
        self.model, self.mesh, self.obstacles = model, mesh, obstacles
        self.own_forward = model.forward
        self.__signature__ = inspect.signature(model.forward)  # Trainer chooses a dataset's columns by it
        self.rotary_may_read_length = any(
            getattr(module, "rope_type", "default") not in ("default", "llama3") for module in model.modules()
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(**dict(zip(self.__signature__.parameters, args, strict=False)), **kwargs)

    def _forward(
        self,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: Tensor | int = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        for name, value in others.items():
            if value is not None and value is not False:
                raise UsageError(f"a sequence-parallel model cannot take {name}; leave it out")
        _check_settings(self.model)
        self._check_partitions()
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None or (input_ids is not None and inputs_embeds is not None):
            raise UsageError("give either input_ids or inputs_embeds")
        batch = Batch.read(tokens, attention_mask, position_ids)
        self._require_one_batch(tokens, attention_mask, position_ids, labels, shift_labels)
        if reason := self.obstacles.get(batch.kind):
            raise UsageError(f"{type(self.model).__name__} cannot be sequence parallel with {batch.kind}: {reason}")
        targets = _targets(labels, shift_labels, tokens)
        if targets is not None and (isinstance(logits_to_keep, Tensor) or logits_to_keep):
            raise UsageError("logits_to_keep cannot be used with labels; label the other tokens -100")

        ranks, cut = self.mesh.sequence_group, self.mesh.cut(tokens.size(1), None)
        places = cut.part(torch.arange(tokens.size(1), device=tokens.device), ranks.rank)
        logits = self._own_logits(batch, places, cut.lengths)
        if targets is None:
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            output = CausalLMOutputWithPast(logits=self._join_logits(logits, cut, kept))
        else:
            own_targets = targets[:, places].flatten().to(logits.device)
            own_sum = F.cross_entropy(logits.flatten(0, 1).float(), own_targets, reduction="sum")
            count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
            output = CausalLMOutputWithPast(loss=collectives.reduce(own_sum, ranks) / count)
        wants_dict = self.model.config.return_dict if return_dict is None else return_dict
        return output if wants_dict else output.to_tuple()

    def _own_logits(self, batch: Batch, places: Tensor, lengths: list[int]) -> Tensor:
        """[b, this rank's tokens, vocabulary]."""
        tokens = len(places)
        if self.rotary_may_read_length or not tokens:
            # Some rotary embeddings scale by the highest position that they get, and no model runs on no tokens. So
            # the token with that position comes along, and attention and the loss leave it out.
            places = torch.cat([places, batch.positions.amax(0).argmax()[None].to(places.device)])
        with interface.attending_with(_SplitAttention(self.mesh, batch.mask, lengths)):
            logits = self.own_forward(**batch.arguments(places)).logits
        return logits if len(places) == tokens else logits[:, :tokens]

    def _join_logits(self, own: Tensor, cut: Cut, kept: Tensor | slice) -> Tensor:
        """[b, kept tokens, vocabulary], on every rank. The other tokens' logits are not sent."""
        ranks = self.mesh.sequence_group
        places = torch.arange(sum(cut.lengths), device=own.device)
        by_rank = cut.by_rank(places)
        is_kept = torch.isin(by_rank, places[kept])
        parts = is_kept.split(cut.lengths)
        joined = collectives.join(own.transpose(0, 1)[parts[ranks.rank]], ranks, [int(part.sum()) for part in parts])
        rows = cut.in_order(is_kept.cumsum(0) - 1)  # where each kept token lies in `joined`
        return joined.transpose(0, 1)[:, rows[kept]].contiguous()

    def _check_partitions(self) -> None:
        """Left to itself, ZeRO-3 partitions over the data-parallel ranks alone, and reduces over no others."""
        group = getattr(next(self.model.parameters()), "ds_process_group", None)
        if group is not None and group.size() != self.mesh.replica_group.size:
            raise UsageError(
                "ZeRO stage 3 must partition the weights over all ranks; before deepspeed.initialize, call "
                "deepspeed.zero.Init(model, mesh.replica_group.handle, config_dict_or_path=config, mpu=mpu(mesh))"
            )

    def _require_one_batch(self, tokens: Tensor, *others: Tensor | None) -> None:
        if tokens.dim() == 3:  # embeddings are too large to copy to the host, and a maximum is not rounded
            tokens = tokens.detach().amax(2)
        if len(set(self.mesh.sequence_group.gather_ints(checksum(tokens, *others)))) > 1:
            raise UsageError(
                "the ranks that share a sequence got different batches; choose the data by mesh.dp_rank, or use "
                "megatron.SequenceParallelTrainer in place of transformers' Trainer"
            )


class _SplitAttention:
    """Attention over the ranks, for all layers of one call. `lengths` are the ranks' numbers of tokens."""

    def __init__(self, mesh: Mesh, mask: Mask, lengths: list[int]) -> None:
        self.mesh, self.mask, self.lengths = mesh, mask, lengths

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, dropout: float
    ) -> Tensor:
        mesh, total = self.mesh, sum(self.lengths)
        # Recomputation restores torch's generator, and so draws the same seed.
        whole_dropout = Dropout(dropout, int(torch.randint(2**62, (), device="cpu"))) if dropout else None

        def kernel_for_heads(heads: range) -> Kernel:
            own_dropout = whole_dropout and whole_dropout.part(mesh.dp_rank, heads.start)
            mask = self.mask.with_window(window)
            return attention_kernel(
                mesh.cp_group, queries=total, keys=total, mask=mask, scale=scale, dropout=own_dropout
            )

        if torch.is_autocast_enabled(query.device.type):  # rotary embeddings leave q and k in fp32
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        tokens = self.lengths[mesh.sequence_rank]
        extra = len(query) - tokens
        if extra:
            query, key, value = query[:tokens], key[:tokens], value[:tokens]
        strategy = choose_strategy(mesh, Heads(range(query.size(2)), query.size(2) // key.size(2)))
        output = strategy.attend(kernel_for_heads, query, key, value, mesh.ulysses_lengths(self.lengths))
        return torch.cat([output, output.new_zeros(extra, *output.shape[1:])]) if extra else output


def _targets(labels: Tensor | None, shift_labels: Tensor | None, tokens: Tensor) -> Tensor | None:
    """What each token is to predict."""
    targets = shift_labels
    if targets is None and labels is not None:
        targets = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
    if targets is not None and targets.shape != tokens.shape[:2]:
        raise UsageError(f"labels must have the batch's shape {list(tokens.shape[:2])}, not {list(targets.shape)}")
    return targets


def _check_settings(model: PreTrainedModel) -> None:
    for config in (model.config, model.config.get_text_config()):
        for name, reason in _REFUSED_SETTINGS.items():
            if getattr(config, name, None):
                raise UsageError(
                    f"{type(model).__name__} cannot be sequence parallel with {name}, because {reason}; "
                    "turn it off in the config"
                )


def _refuse_generation(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("a sequence-parallel model cannot generate; save it, and load it again for that")
