"""The embedding table and the output layer, split by words over TP."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels import loss
from megatron.kernels.decoding import linear
from megatron.kernels.transfer import to_device
from megatron.parallel import collectives
from megatron.parallel.group import even_lengths, spans
from megatron.parallel.initialization import Initializer
from megatron.parallel.layers import Lengths, enter, leave
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule


class _WordTable(SlicedModule):
    """An even share of the true vocabulary, padded to a size that matrix products like."""

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        name: str,
        initializer: Initializer,
        tied_to: "_WordTable | None" = None,
        is_copy: bool = False,
    ) -> None:
        super().__init__()
        self.is_tied_across_stages = mesh.pp > 1 and not config.untie_embeddings_and_output_weights
        if not config.vocab_size:
            raise UsageError("a model with embeddings needs the config's vocab_size")
        self.group, self.vocab_size = mesh.tp_group, config.vocab_size
        self.fused_kernels, self.embedding_scale = config.fused_kernels, config.embedding_scale
        self.counts = even_lengths(config.vocab_size, mesh.tp)
        self.words = spans(self.counts)[mesh.tp_rank]
        padding = config.embedding_padding_id
        self.padding_row = padding - self.words.start if padding is not None and padding in self.words else None
        if tied_to is not None:
            self.weight: torch.nn.Parameter = tied_to.weight
            return
        multiple = config.make_vocab_size_divisible_by
        rows = Slice(f"{name}.weight", (config.vocab_size, config.hidden_size), 0, self.words)
        layout = Layout([rows], sharded=True, length=math.ceil(self.counts[0] / multiple) * multiple, is_copy=is_copy)
        values = initializer.normal(layout, config.init_method_std, config.params_dtype)
        self.weight = self.new_parameter("weight", layout, values)

    def check(self, ids: Tensor, name: str, ignored: int = 0) -> None:
        """A word that no rank holds, or a row of padding, would otherwise pass as zeros.

        For ids on a GPU the host has to wait for the answer.
        """
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise UsageError(f"{name} must be whole numbers, not {ids.dtype}")
        ids = ids.long()
        outside = ((ids < 0) | (ids >= self.vocab_size)) & (ids != ignored)
        if outside.any():
            raise UsageError(
                f"{name} hold {int(ids[outside][0])}, which is outside the vocabulary of {self.vocab_size} words; "
                "use the tokenizer that made the data"
            )


class VocabParallelEmbedding(_WordTable):
    def forward(self, ids: Tensor, lengths: Lengths = None) -> Tensor:
        return self.scaled(self._look_up(ids, lengths))

    def scaled(self, vectors: Tensor) -> Tensor:
        if self.embedding_scale == 1:
            return vectors
        # Gemma was trained with its scale rounded to the weights' precision.
        return vectors * torch.tensor(self.embedding_scale, dtype=vectors.dtype, device="cpu")

    def _look_up(self, ids: Tensor, lengths: Lengths) -> Tensor:
        self.check(ids, "the input ids")
        ids = to_device(ids.long(), self.weight.device)
        if self.group.size == 1:
            return F.embedding(ids, self.weight, self.padding_row)
        is_here = (ids >= self.words.start) & (ids < self.words.stop)
        vectors = F.embedding((ids - self.words.start) * is_here, self.weight, self.padding_row)
        return leave(vectors.masked_fill(~is_here[..., None], 0), self.group, lengths)


class VocabParallelOutput(_WordTable):
    def forward(
        self, hidden: Tensor, lengths: Lengths = None, labels: Tensor | None = None, factors: Tensor | None = None
    ) -> Tensor:
        """Logits [s, b, vocabulary]; with `labels` the losses [s, b]; with `factors` too, their weighted sum."""
        hidden = enter(hidden, self.group, lengths)
        if labels is None:
            logits = linear(hidden, self.weight)[..., : len(self.words)]
            return collectives.join(logits.movedim(2, 0), self.group, self.counts).movedim(0, 2)

        inputs = self.autocast(hidden).flatten(0, 1), self.autocast(self.weight), self.checked_labels(labels.flatten())
        vocabulary, rows = self.vocabulary(), loss.target_rows(labels, self.weight.device)
        if factors is None:
            return loss.token_losses(*inputs, vocabulary, self.fused_kernels, rows=rows).view(labels.shape)
        return loss.weighted_loss(*inputs, factors.flatten(), vocabulary, self.fused_kernels, rows)

    def checked_labels(self, labels: Tensor) -> Tensor:
        """On the weight's device."""
        self.check(labels, "the labels", loss.IGNORED)
        return to_device(labels.long(), self.weight.device)

    def vocabulary(self) -> loss.Vocabulary:
        return loss.Vocabulary(self.words, self.group.all_gather if self.group.size > 1 else None)

    @staticmethod
    def autocast(tensor: Tensor) -> Tensor:
        device = tensor.device.type
        return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
