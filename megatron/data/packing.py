"""Packs a step's conversations into rows, and deals the rows to the data-parallel ranks."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from megatron.data.batch import Batch
from megatron.data.chats import Conversation
from megatron.kernels.loss import IGNORED

Row = list[int]  # the places of its items in the step


def plan_rows(tokens: np.ndarray, costs: np.ndarray, capacity: int, ranks: int) -> list[list[Row]]:
    """Each rank's rows, for items of these sizes and amounts of work. An item larger than `capacity` gets its own row.

    All ranks have equally many rows, because ZeRO makes them meet in every micro-batch. A row may be empty.
    """
    tokens = np.minimum(tokens, capacity)
    rows_per_rank = max(1, math.ceil(tokens.sum() / (capacity * ranks)))
    while (rows := _fill(tokens, costs, capacity, rows_per_rank * ranks)) is None:
        rows_per_rank = math.ceil(1.02 * rows_per_rank)

    # Rows of like cost run side by side, and the dearest of them goes to the rank with the least work so far.
    rows.sort(key=lambda row: -costs[row].sum())
    plan: list[list[Row]] = [[] for _ in range(ranks)]
    work = np.zeros(ranks)
    for start in range(0, len(rows), ranks):
        for rank, row in zip(work.argsort(kind="stable"), rows[start : start + ranks], strict=True):
            plan[rank].append(row)
            work[rank] += costs[row].sum()
    return plan


def _fill(tokens: np.ndarray, costs: np.ndarray, capacity: int, count: int) -> list[Row] | None:
    """Each item, the dearest first, joins the row with the least work that has room. None if one finds no room."""
    rows: list[Row] = [[] for _ in range(count)]
    held, work = np.zeros(count, np.int64), np.zeros(count)
    for item in (-costs).argsort(kind="stable"):
        has_room = held + tokens[item] <= capacity
        if not has_room.any():
            return None
        row = np.where(has_room, work, np.inf).argmin()
        rows[row].append(int(item))
        held[row] += tokens[item]
        work[row] += costs[item]
    return rows


def pack(conversations: Sequence[Conversation]) -> Batch:
    """One row, in which each conversation is a document of its own with positions from 0."""
    tokens = np.concatenate([each.tokens for each in conversations]).astype(np.int64)
    is_target = np.concatenate([each.is_target for each in conversations])
    # A conversation's first token is never a target, so no token is asked to predict another conversation.
    labels = np.roll(np.where(is_target, tokens, IGNORED), -1)
    lengths = [len(each.tokens) for each in conversations]
    positions = np.concatenate([np.arange(length) for length in lengths])
    documents = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    parts = tokens, labels, (labels != IGNORED).astype(np.float32), positions, documents
    return Batch(*(torch.from_numpy(part)[None] for part in parts))
