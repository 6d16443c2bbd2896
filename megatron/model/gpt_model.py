"""The language model: embeddings, the stack, and logits or a loss."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.balance import BalanceGroups
from megatron.execution.chunks import Chunks
from megatron.execution.context import Context, Past
from megatron.execution.hooks import is_stock, is_watched
from megatron.kernels.transfer import to_device
from megatron.model.call import Call, context_for_ids
from megatron.model.core_config import resolve_config
from megatron.model.embedding import Embedding
from megatron.model.layer import ParallelTransformerLayer
from megatron.model.output import OutputLayer
from megatron.model.transformer import ParallelTransformer
from megatron.model.unsupported import refuse
from megatron.parallel import collectives
from megatron.parallel.adapters import freeze_base
from megatron.parallel.initialization import Initializer
from megatron.parallel.mesh import Mesh
from megatron.parallel.stage import Stage


class GPTModel(nn.Module):
    """Whatever `parallel_output` and `return_moe_loss` say, logits are whole over TP and a call returns a pair.

    In a pipeline, only the first stage has `embedding` and only the last `output_layer`.
    """

    def __init__(
        self,
        config: ModelConfig,
        num_tokentypes: int = 0,
        parallel_output: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
        return_moe_loss: bool = True,
        *,
        mesh: Mesh | None = None,
        layer_class: type[ParallelTransformerLayer] = ParallelTransformerLayer,
        stage: Stage | None = None,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__()
        self.mesh = mesh = mesh or Mesh.default()
        self.config = config = resolve_config(config, mesh)
        self.stage = stage = stage or Stage.on(mesh)
        refuse(post_process=post_process or not stage.is_last)
        if stage.is_first and not pre_process and not config.untie_embeddings_and_output_weights:
            raise UsageError(
                "pre_process=False leaves out the embeddings, to which the output layer is tied; "
                "leave it at True, or add --untie-embeddings-and-output-weights"
            )
        refuse(num_tokentypes=num_tokentypes)
        initializer = initializer or Initializer.default(mesh)
        if stage.is_first and pre_process:
            self.embedding = Embedding(config, mesh, initializer)
        self.encoder = ParallelTransformer(
            config, pre_process=pre_process, mesh=mesh, layer_class=layer_class, stage=stage, initializer=initializer
        )
        if stage.is_last:
            self.output_layer = self._output_layer(initializer)
        if config.lora_rank:
            freeze_base(self)

    def _output_layer(self, initializer: Initializer) -> OutputLayer:
        config, mesh = self.config, self.mesh
        if config.untie_embeddings_and_output_weights:
            return OutputLayer(config, mesh, "output_layer", initializer)
        if self.stage.is_first:
            return OutputLayer(config, mesh, "word_embeddings", initializer, self.embedding.word_embeddings)
        return OutputLayer(config, mesh, "word_embeddings", initializer, is_copy=True)

    def set_input_tensor(self, input_tensor: Tensor | Sequence[Tensor | None] | None) -> None:
        """With `pre_process=False`, later calls take these hidden states, [s, b, h], in place of embeddings."""
        self.encoder.set_input_tensor(input_tensor)

    def _given_input(self, input_ids: Tensor, context: Context) -> Tensor:
        hidden = self.encoder.given_input()
        tokens = input_ids.size(1) if context.tp_lengths is None else context.tp_lengths[self.mesh.tp_rank]
        if list(hidden.shape) != (shape := [tokens, len(input_ids), self.config.hidden_size]):
            raise UsageError(f"set_input_tensor got the shape {list(hidden.shape)}, but input_ids needs {shape}")
        return hidden

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        retriever_input_ids: None = None,
        retriever_position_ids: None = None,
        retriever_attn_mask: None = None,
        labels: Tensor | None = None,
        tokentype_ids: None = None,
        inference_params: Any = None,
        curriculum_seqlen: int | None = None,
        *,
        loss_mask: Tensor | None = None,
        layer_past: Sequence[Past] | None = None,
        get_present: bool = False,
        get_key_value: bool = False,
        sequence_length: int | None = None,
        dropout_seed: int | None = None,
        rotary_lengths: Tensor | None = None,
        balance_groups: BalanceGroups | None = None,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Logits [b, s, vocabulary], or with `labels` each token's loss, or with `loss_mask` too their masked mean.

        The second result is the cache, if it was asked for. Otherwise it is the balance loss of each expert layer, over
        all real tokens together or within each of the `balance_groups`.

        Where ranks share a sequence, the ids, positions, labels and logits are this rank's part. Masks cover the whole
        sequence, and the losses are all ranks' parts end to end.

        The inputs may lie on the host. With `sequence_length` (of the whole that `Mesh.split` cut) and `dropout_seed`,
        each the same on all ranks of a sample, such a call never waits for a GPU.

        LongRoPE's angles depend on the sequence's length, which is the batch's highest position plus one. To give each
        token another, such as its own document's, pass `rotary_lengths` in the shape of `position_ids`.

        `curriculum_seqlen` keeps only so many tokens of each input. Where ranks share a sequence, cut it beforehand.
        """
        refuse(retriever_input_ids=retriever_input_ids, retriever_position_ids=retriever_position_ids)
        refuse(retriever_attn_mask=retriever_attn_mask, tokentype_ids=tokentype_ids)
        past = self.encoder.read_pasts(layer_past)[0]
        can_cut = self.mesh.sequence_group.size == 1 and all(
            each is None for each in (past, inference_params, balance_groups)
        )
        if curriculum_seqlen is not None and can_cut:
            first = partial(_first_tokens, count=curriculum_seqlen)
            input_ids, position_ids, labels = first(input_ids), first(position_ids), first(labels)
            attention_mask, loss_mask, rotary_lengths = first(attention_mask), first(loss_mask), first(rotary_lengths)
            sequence_length = sequence_length and min(sequence_length, curriculum_seqlen)
        if labels is not None and self.stage.is_last:
            labels = labels.cpu()  # to be checked there. Waiting for them is free only before the layers are queued
        call = Call(
            attention_mask,
            position_ids,
            past,
            get_present or get_key_value,
            inference_params,
            sequence_length=sequence_length,
            dropout_seed=dropout_seed,
            rotary_lengths=rotary_lengths,
            balance_groups=balance_groups,
        )
        context = self.build_context(call, input_ids)
        if curriculum_seqlen is not None and sum(context.sp_lengths) > curriculum_seqlen:
            raise UsageError(
                f"curriculum_seqlen {curriculum_seqlen} cannot cut {sum(context.sp_lengths)} tokens that ranks share, "
                "or that come with a cache or balance_groups; cut the whole sequence before the call"
            )
        _check_targets(input_ids, labels, loss_mask, sum(context.sp_lengths))

        result, presents = self._encode(input_ids, layer_past, context, for_loss=labels is not None)
        if self.stage.is_last:
            result = self._logits(result, context) if labels is None else self._loss(result, labels, loss_mask, context)
        result = self.stage.share(result)
        return result, presents if context.get_present else self.encoder.balance_losses(context, result)

    @torch.no_grad()
    def last_logits(self, input_ids: Tensor, count: int, sequence_length: int) -> Tensor:
        """The logits [b, count, vocabulary] of the whole sequence's last tokens, on every rank. No others are made."""
        context = self.build_context(Call(None, None, None, False, sequence_length=sequence_length), input_ids)
        result, _ = self._encode(input_ids, None, context, for_loss=True)
        if self.stage.is_last:
            result = self.output_layer(_last_hidden(result, count, context)).transpose(0, 1).contiguous()
        return self.stage.share(result)

    def build_context(self, call: Call, input_ids: Tensor) -> Context:
        device = next(self.parameters(), input_ids).device  # a replica of torch's DataParallel lists no parameters
        return context_for_ids(self, call, input_ids, device)

    def _encode(
        self, input_ids: Tensor, layer_past: Sequence[Past] | None, context: Context, for_loss: bool
    ) -> tuple[Any, tuple[Past, ...]]:
        """FPDT's chunks pass between two modules only if no code of a user's sees them there.

        Each module runs in chunks whichever form it gets, so the collectives do not depend on a rank's hooks.
        """
        encoder = self.encoder
        in_chunks = context.chunk_count > 1 and _passes_chunks(encoder, ParallelTransformer)
        if not self.stage.is_first:
            hidden = torch.empty(0, device=context.device)  # the stack receives the hidden states
        elif encoder.needs_input_tensor:
            hidden = self._given_input(input_ids, context)
        elif in_chunks and _passes_chunks(self.embedding, Embedding):
            hidden = self.embedding(input_ids, context, keeps_chunks=True)
        else:
            hidden = self.embedding(input_ids, context)
        if in_chunks and for_loss and self.stage.is_last and _passes_chunks(self.output_layer, OutputLayer):
            return encoder(hidden, layer_past=layer_past, context=context, keeps_chunks=True)
        return encoder(hidden, layer_past=layer_past, context=context)

    def _logits(self, hidden: Tensor, context: Context) -> Tensor:
        return context.in_order(self.output_layer(hidden, context.tp_lengths)).transpose(0, 1).contiguous()

    def _loss(self, hidden: Tensor | Chunks, labels: Tensor, loss_mask: Tensor | None, context: Context) -> Tensor:
        ranks = self.mesh.sequence_group
        if loss_mask is None:
            return collectives.join(
                self._own_loss(hidden, labels.T, None, context), ranks, context.sp_lengths
            ).T.contiguous()
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        weights = to_device(loss_mask.T, context.device).to(dtype)
        own_sum = self._own_loss(hidden, labels.T, context.sp_cut.part(weights, ranks.rank), context)
        count = weights.sum()
        return collectives.reduce(own_sum, ranks) / count.where(count != 0, 1)

    def _own_loss(self, hidden: Tensor | Chunks, labels: Tensor, weights: Tensor | None, context: Context) -> Tensor:
        """The losses of this rank's tokens, [s, b], or their weighted sum."""
        if isinstance(hidden, Chunks):
            return self.output_layer(hidden, None, labels, weights, context=context)
        in_chunks = context.chunk_count > 1 and is_stock(self.output_layer, OutputLayer)
        labels, options = context.by_tp_rank(labels), {"context": context} if in_chunks else {}
        if weights is None:
            return context.in_order(self.output_layer(hidden, context.tp_lengths, labels, **options))
        return self.output_layer(hidden, context.tp_lengths, labels, context.by_tp_rank(weights), **options)


class GPTModelPipe(GPTModel):
    """A GPTModel that `pretrain` feeds through its `_megatron_batch_fn`, and not through the script's forward step."""

    def __init__(
        self,
        config: ModelConfig,
        num_tokentypes: int = 0,
        parallel_output: bool = True,
        *,
        mesh: Mesh | None = None,
        layer_class: type[ParallelTransformerLayer] = ParallelTransformerLayer,
    ) -> None:
        super().__init__(config, num_tokentypes, parallel_output, mesh=mesh, layer_class=layer_class)


def _first_tokens(tensor: Tensor | None, count: int) -> Any:
    """Of a tensor whose last dimension runs over tokens, as the last two of a square mask do."""
    if count < 1:
        raise UsageError(f"curriculum_seqlen must be 1 or more, not {count}")
    if tensor is None:
        return None
    return tensor[..., :count, :count] if tensor.dim() > 2 else tensor[..., :count]


def _passes_chunks(module: nn.Module, kind: type[nn.Module]) -> bool:
    return is_stock(module, kind) and not is_watched(module)


def _last_hidden(hidden: Tensor | Chunks, count: int, context: Context) -> Tensor:
    """[count, b, h]. Each rank fills in the tokens that it holds, and the ranks add their results."""
    mesh, is_cut_over_tp = context.mesh, context.tp_cut is not None
    places = torch.arange(count - sum(context.sp_lengths), count, device="cpu")  # negative before the last tokens
    places = mesh.split(places, sequence_parallel=is_cut_over_tp, config=context.config)
    places = places[places >= 0]
    pieces = hidden.contents().values.take() if isinstance(hidden, Chunks) else [hidden]
    own = reduce(lambda earlier, piece: torch.cat([earlier[-count:], piece[-count:]]), pieces)
    last = own.new_zeros(count, *own.shape[1:])
    last[places] = own[len(own) - len(places) :]
    return (mesh.model_group if is_cut_over_tp else mesh.sequence_group).all_reduce(last)


def _check_targets(input_ids: Tensor, labels: Tensor | None, loss_mask: Tensor | None, tokens: int) -> None:
    if labels is not None and labels.shape != input_ids.shape:
        raise UsageError(f"labels has shape {list(labels.shape)}, but input_ids has {list(input_ids.shape)}")
    if loss_mask is None:
        return
    if labels is None:
        raise UsageError("loss_mask needs labels")
    if loss_mask.shape != (len(input_ids), tokens):
        raise UsageError(
            f"loss_mask has shape {list(loss_mask.shape)}, not {[len(input_ids), tokens]}: it covers all ranks' parts"
        )
