"""Runs a model over windows of text and passkey prompts, in any layout. Every rank gets the results."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from megatron.errors import UsageError
from megatron.evaluation.passkey import Passkeys, Trial
from megatron.evaluation.results import Bucket, Cell, Loss, Retrieval
from megatron.evaluation.windows import Windows
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.group import even_lengths, spans

_Item = TypeVar("_Item")


@torch.no_grad()
def loss_by_position(model: GPTModel, windows: Windows, buckets: int, batch_size: int) -> Loss:
    count, length = len(windows.tokens), windows.tokens.shape[1] - 1
    places = spans(even_lengths(length, min(buckets, length)))
    own_part = partial(model.mesh.split, dim=1, config=model.config)
    cut = model.mesh.cut(length, model.config.chunk_size)  # the losses come rank by rank

    def bucket_means(batch: Sequence[np.ndarray]) -> Tensor:
        tokens = torch.from_numpy(np.stack(batch))
        losses, _ = model(own_part(tokens[:, :-1]), labels=own_part(tokens[:, 1:]), sequence_length=length)
        by_bucket = cut.in_order(losses.T.cpu().double()).split([len(place) for place in places])
        return torch.stack([part.mean(0) for part in by_bucket], dim=1)

    with _progress("loss", count * length, model.mesh) as bar:
        means = _map_batches(bucket_means, list(windows.tokens), length, batch_size, model.mesh, bar).mean(0).tolist()
    rows = [Bucket(place[0], place[-1], count * len(place), mean) for place, mean in zip(places, means, strict=True)]
    overall = fmean(means, [len(place) for place in places])
    return Loss(length, count, windows.documents, windows.skipped, windows.is_packed, overall, rows)


@torch.no_grad()
def passkey_retrieval(model: GPTModel, passkeys: Passkeys, trials: list[list[Trial]], batch_size: int) -> Retrieval:
    """`trials` holds a list for each length."""
    cells = []
    with _progress("passkey", sum(trial.length for each in trials for trial in each), model.mesh) as bar:
        for of_one_length in trials:
            length = of_one_length[0].length
            scores = _map_batches(partial(_score, model, passkeys), of_one_length, length, batch_size, model.mesh, bar)
            for depth, pairs in groupby(zip(of_one_length, scores.tolist(), strict=True), lambda pair: pair[0].depth):
                right, losses = zip(*(score for _, score in pairs), strict=True)
                cells.append(Cell(length, depth, len(right), int(sum(right)), fmean(losses)))
    return Retrieval(passkeys.seed, cells)


def _score(model: GPTModel, passkeys: Passkeys, batch: Sequence[Trial]) -> Tensor:
    """For each trial, whether greedy decoding gives the key, and the key's loss.

    Decoding gives the key exactly if each of its tokens is the likeliest after those before it. One pass tells that.
    """
    tokens = torch.tensor([passkeys.tokens(trial) for trial in batch])
    answers = [torch.tensor(passkeys.answers[trial.key]) for trial in batch]
    longest = max(map(len, passkeys.answers.values()))  # of all keys, so that every rank makes as many passes
    logits = _decoding_logits(model, tokens[:, :-1], longest).cpu().double()
    scores = []
    for row, answer in zip(logits, answers, strict=True):
        own = row[-len(answer) :]
        # As in generation, a row that only pads the vocabulary is never chosen.
        is_right = torch.equal(own[:, : passkeys.tokenizer.vocab_size].argmax(1), answer)
        scores.append((is_right, F.cross_entropy(own, answer, reduction="sum").item()))
    return torch.tensor(scores, dtype=torch.float64)


def _decoding_logits(model: GPTModel, tokens: Tensor, count: int) -> Tensor:
    """The logits that decoding would have at each of the last `count` tokens."""
    config, length = model.config, tokens.size(1)
    beyond = length - config.rope_original_max_position_embeddings
    if config.rope_scaling == "longrope" and 0 < beyond < count:
        # Decoding would change LongRoPE's factors on the way, so the tokens before that need a pass of their own.
        parts = _decoding_logits(model, tokens[:, :-beyond], count - beyond), _decoding_logits(model, tokens, beyond)
        return torch.cat(parts, dim=1)
    return model.last_logits(model.mesh.split(tokens, 1, config=config), count, length)


def _progress(name: str, tokens: int, mesh: Mesh) -> tqdm:
    return tqdm(desc=name, total=tokens, unit="token", unit_scale=True, disable=mesh.world.rank != 0)


def _map_batches(
    measure: Callable[[Sequence[_Item]], Tensor],
    items: Sequence[_Item],
    length: int,
    batch_size: int,
    mesh: Mesh,
    bar: tqdm,
) -> Tensor:
    """A row of numbers for each item, in their order. The data-parallel ranks each take a batch at a time."""
    rows = []
    for start in range(0, len(items), batch_size * mesh.dp):
        step = items[start : start + batch_size * mesh.dp]
        own = step[mesh.dp_rank * batch_size : (mesh.dp_rank + 1) * batch_size]
        if not own and mesh.ep > 1:
            measure(step[:1])  # the other ranks' tokens need this one's experts
        for part in mesh.dp_group.gather_objects(measure(own).tolist() if own else []):
            rows += part
        if not all(math.isfinite(number) for row in rows[start:] for number in row):
            raise UsageError(
                f"the loss is not finite at {length} tokens; the weights have diverged, or --fp16 overflows and "
                "--bf16 will not"
            )
        bar.update(len(step) * length)
    return torch.tensor(rows, dtype=torch.float64)
