"""The logits after a prompt, and after each token that is added to it, with little Python between the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache

from megatron.execution.decode_step import DecodeStep
from megatron.inference import caches
from megatron.inference.body import Body, Head
from megatron.inference.reuse import last_step
from megatron.model.rotary import local_rotation_at, rotation_at

_ROTATIONS_AT_ONCE = 128


class Continuation:
    """The body computes the prompt and the next token, and so checks the inputs and chooses a decoding step.

    Later tokens go straight to that step, for as long as it has room. All logits are fresh fp32 tensors, [b, words].
    """

    def __init__(self, body: Body, head: Head, cache: Cache, mask: Tensor | None, positions: Tensor) -> None:
        """`mask` and `positions` are the prompt's."""
        self._body, self._head, self.cache = body, head, cache
        self._mask, self._positions = mask, positions
        self._added = 0
        self._shortcut: _Shortcut | None = None

    def read_prompt(self, ids: Tensor, chunk_size: int | None) -> Tensor:
        stop = 0
        for chunk in ids.split(chunk_size or ids.size(1), dim=1):
            start, stop = stop, stop + chunk.size(1)
            mask = None if self._mask is None else self._mask[:, :stop]
            hidden = self._run_body(chunk, mask, self._positions[:, start:stop])
        return self._head(hidden).float()

    def add(self, ids: Tensor) -> Tensor:
        """`ids` are the whole text, which has grown by one token in each row."""
        tokens, past = ids[:, -1], self._positions.size(1) + self._added
        self._added += 1
        if past == self._body.rereads_after:
            return self._read_again(ids)
        if self._shortcut is not None and self._shortcut.step.has_room(len(tokens), past):
            return self._shortcut.add(tokens)
        self.update_cache()
        positions = self._positions[:, -1:] + self._added
        hidden = self._run_body(tokens[:, None], self._whole_mask(), positions)
        step = last_step(self._body.gpt.encoder, self.cache)
        self._shortcut = None if step is None else _Shortcut(step, self._body, self._head, len(tokens), positions)
        return self._head(hidden).float()

    def update_cache(self) -> None:
        """Until this is called, the cache may lack the latest tokens."""
        if self._shortcut is not None:
            caches.write(self.cache, self._shortcut.step.presents())

    def _read_again(self, ids: Tensor) -> Tensor:
        self.cache, self._shortcut = DynamicCache(config=self._body.settings), None
        added = self._positions[:, -1:] + torch.arange(1, self._added + 1, device=self._positions.device)
        positions = torch.cat([self._positions, added], dim=1)
        return self._head(self._run_body(ids, self._whole_mask(), positions)).float()

    def _whole_mask(self) -> Tensor | None:
        return None if self._mask is None else F.pad(self._mask, (0, self._added), value=1)

    def _run_body(self, ids: Tensor, mask: Tensor | None, positions: Tensor) -> Tensor:
        """The last token's hidden state."""
        inputs = {"attention_mask": mask, "position_ids": positions, "cache": self.cache}
        return self._body(ids, **inputs, use_cache=True, return_dict=True).last_hidden_state[:, -1]


class _Shortcut:
    """The embedding, a decoding step and the head, for the tokens after the one at `positions`, [b or 1, 1]."""

    def __init__(self, step: DecodeStep, body: Body, head: Head, rows: int, positions: Tensor) -> None:
        self.step, self._config = step, body.gpt.config
        self._words = body.gpt.embedding.word_embeddings
        self._position_embeddings = body.gpt.embedding.position_embeddings
        weight = head.weight[: self._config.vocab_size]  # without the rows that pad it
        self._logits = weight.new_empty(rows, len(weight))
        self._run_head = step.bind_head(weight, self._logits)
        self._start, self._added = positions, 0
        self._coming_rotations: list[tuple[Tensor, ...]] = []  # for each of the next tokens

    def add(self, tokens: Tensor) -> Tensor:
        self._added += 1
        hidden = self._words.scaled(self._words.weight.index_select(0, tokens))
        if self._position_embeddings is not None:
            hidden += self._position_embeddings(self._start[:, 0] + self._added)
        self.step.advance(hidden, self._rotations())
        self._run_head()
        return self._logits.to(torch.float32, copy=True)

    def _rotations(self) -> tuple[Tensor, ...]:
        if not self._config.use_rotary_position_embeddings:
            return ()
        place = (self._added - 1) % _ROTATIONS_AT_ONCE
        if place == 0:
            positions = self._start + self._added + torch.arange(_ROTATIONS_AT_ONCE, device=self._start.device)
            # Each token takes the frequencies that a call with that token alone would.
            lengths = positions.amax(0) + 1 if self._config.rope_scaling == "longrope" else None
            rotations = [rotation_at(positions, self._config, lengths)]
            if self._config.local_rotary_base:
                rotations.append(local_rotation_at(positions, self._config))
            tables = (torch.stack(rotation, dim=1)[:, :, :, 0].unbind() for rotation in rotations)
            self._coming_rotations = list(zip(*tables, strict=True))
        return self._coming_rotations[place]
