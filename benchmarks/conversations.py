"""Seeded conversations of mixed lengths, for timing. Their words mean nothing."""

import json
import math
import random
from pathlib import Path

EXCHANGES = {1: 0.7, 2: 0.2, 3: 0.1}  # the share of the conversations that have so many
# A turn's length in words is log-normal, with this median and this deviation of its logarithm.
TURN_LENGTHS = {"user": (30, 1.0), "assistant": (100, 0.9)}
LONGEST_TURN = 1000
# Each is one token in the usual vocabularies.
WORDS = ("the", "of", "and", "water", "light", "city", "number", "make", "small", "green", "after", "house", "read")


def write_conversations(path: Path, count: int, seed: int) -> None:
    generator = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            (exchanges,) = generator.choices(list(EXCHANGES), list(EXCHANGES.values()))
            messages = [_turn(role, generator) for _ in range(exchanges) for role in TURN_LENGTHS]
            print(json.dumps({"messages": messages}), file=file)


def _turn(role: str, generator: random.Random) -> dict[str, str]:
    median, deviation = TURN_LENGTHS[role]
    length = min(math.ceil(generator.lognormvariate(math.log(median), deviation)), LONGEST_TURN)
    return {"role": role, "content": " ".join(generator.choices(WORDS, k=length))}
