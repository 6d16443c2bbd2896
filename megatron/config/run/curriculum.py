"""The length to which the training samples are cut, at each iteration. Iterations count from 1."""

import math
from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RootCurriculum:
    """DeepSpeed's fixed_root, which at degree 1 is fixed_linear."""

    shortest: int
    longest: int
    iterations: int
    multiple: int
    degree: float = 1

    def length(self, iteration: int) -> int:
        if self.shortest == self.longest:
            return self.longest
        progress = (iteration / self.iterations) ** (1 / self.degree)
        length = math.floor(progress * (self.longest - self.shortest) + self.shortest)
        return min(length - length % self.multiple, self.longest)

    @property
    def last_iteration(self) -> int:
        """The first with the final length. If that is no multiple, the curve takes a little longer to reach it."""
        return 1 + bisect_left(range(1, 2**62), self.longest, key=self.length)

    def lengths(self) -> list[int]:
        """Those that may occur."""
        return [*range(self.length(1), self.longest, self.multiple), self.longest]


@dataclass(frozen=True, kw_only=True)
class DiscreteCurriculum:
    """DeepSpeed's fixed_discrete. Each length holds up to and including its end, and the last has none."""

    stages: tuple[int, ...]
    ends: tuple[int, ...]

    def length(self, iteration: int) -> int:
        return self.stages[bisect_left(self.ends, iteration)]

    @property
    def longest(self) -> int:
        return self.stages[-1]

    @property
    def last_iteration(self) -> int:
        return max(self.ends, default=0) + 1

    def lengths(self) -> list[int]:
        return list(self.stages)


Curriculum = RootCurriculum | DiscreteCurriculum
