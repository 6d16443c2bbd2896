"""A whole batch as transformers means it, and the arguments with which a model runs on some of its tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.inference.masks import packed_documents
from megatron.kernels import Mask

PLAIN, PADDING, PACKING = "a plain batch", "padding", "packed position_ids"


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [b, s] ids, or [b, s, h] embeddings
    positions: Tensor  # [b or 1, s]
    mask: Mask
    kind: str  # PLAIN, PADDING or PACKING

    @classmethod
    def read(cls, tokens: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None) -> "Batch":
        """As in transformers, positions mark documents only if there is no attention mask."""
        rows, length = tokens.shape[:2]
        if attention_mask is not None and getattr(attention_mask, "shape", None) != (rows, length):
            raise UsageError(f"sequence parallelism takes an attention_mask of shape [{rows}, {length}], or none")
        if position_ids is not None and position_ids.shape not in ((rows, length), (1, length)):
            raise UsageError(f"position_ids must have shape [{rows} or 1, {length}], not {list(position_ids.shape)}")
        positions = torch.arange(length, device=tokens.device)[None] if position_ids is None else position_ids
        if attention_mask is not None:
            is_real = (attention_mask.cpu() != 0).long()
            if not is_real.all():
                # Padding is never seen, but it sees the real tokens before it.
                mask = Mask(query_segments=is_real.cummax(1).values, key_segments=is_real)
                return cls(tokens, positions, mask, PADDING)
        elif position_ids is not None:
            documents = packed_documents(position_ids.cpu()).expand(rows, length)
            if documents.max() > 1:
                return cls(tokens, positions, Mask(query_segments=documents, key_segments=documents), PACKING)
        return cls(tokens, positions, Mask(), PLAIN)

    def arguments(self, places: Tensor) -> dict[str, Any]:
        """For a model's own forward, on the tokens at these places."""
        tokens = self.tokens[:, places]
        # With a mask, transformers does not take the jumps in these positions for new documents.
        mask = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        return {
            "input_ids" if tokens.dim() == 2 else "inputs_embeds": tokens,
            "position_ids": self.positions[:, places],
            "attention_mask": mask,
            "use_cache": False,
            "return_dict": True,
        }
