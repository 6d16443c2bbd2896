"""Chooses the layouts to trace: the fastest that fit, the one that needs least, or the one for the longest sequence."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from megatron.config.run import RunConfig
from megatron.errors import UsageError
from megatron.planning import cpu
from megatron.planning.estimate import Estimate
from megatron.planning.estimator import Estimator
from megatron.planning.job import Job
from megatron.planning.layouts import Layout
from megatron.planning.ranks import MOST_RANKS
from megatron.planning.rough.memory import Calibration, RoughMemory
from megatron.planning.rough.sizes import Sizes
from megatron.planning.rough.time import RoughTime

_AT_ONCE = 2  # layouts between two calibrations. It is fixed, so that the result does not depend on the cores
_DOUBT = 1.05  # a layout is traced unless it is guessed to need this much more than there is
_REPEATED_SPLIT = 1.1  # how much faster it must seem if a layout with the same sizes is known to fit
_LENGTH_STEPS = 32  # between one power of two and the next
_MOST_ATTEMPTS = 8  # of a search for ranks or for a length


@dataclass(frozen=True, kw_only=True)
class Plan:
    layout: Layout
    flags: list[str]
    ranks: int
    seq_length: int
    estimate: Estimate
    load: float  # see `Machine.load`

    @property
    def fits(self) -> bool:
        return self.load <= 1

    @property
    def seconds_per_sample(self) -> float:
        return self.estimate.step_seconds / self.estimate.samples


def judge(job: Job, estimator: Estimator) -> Plan:
    """The layout that a run would take from the user's flags alone."""
    run = job.run_as_typed()
    (estimate,) = estimator.estimate([run])
    return _plan(job, Layout.of(run), estimate, estimator)


class Search:
    """Among the layouts of one length on one number of ranks."""

    def __init__(self, job: Job, estimator: Estimator, calibration: Calibration | None = None) -> None:
        self.job, self.machine = job, estimator.machine
        self.plans: list[Plan] = []  # all that have been traced
        is_cpu = self.machine.device.is_cpu
        self._estimator, self._calibration = estimator, calibration or Calibration(cpu.process_bytes() if is_cpu else 0)
        self._refusal: UsageError | None = None
        space = job.space(has_gpu=not is_cpu)
        sizes = Sizes(space.model, space.seq_length, space.samples, self.machine)
        memory = RoughMemory(sizes)
        self._footprints = {layout: memory.of(layout) for layout in space}  # but for those that a run has refused
        self._seconds = cache(RoughTime(sizes).seconds_per_sample)

    @property
    def layout_count(self) -> int:
        return len(self._footprints)

    def with_ranks(self, ranks: int) -> "Search":
        return Search(replace(self.job, ranks=ranks), self._estimator.with_ranks(ranks), self._calibration)

    def with_length(self, length: int) -> "Search":
        return Search(replace(self.job, seq_length=length), self._estimator, self._calibration)

    def fastest(self, traces: int) -> list[Plan]:
        """Those that fit, best first, after so many layouts have been traced. It is empty only if none fits."""
        while len(self.plans) < traces:
            if not self._trace(self._promising(), min(_AT_ONCE, traces - len(self.plans))):
                break
        self._trace_least()
        return sorted((plan for plan in self.plans if plan.fits), key=lambda plan: plan.seconds_per_sample)

    def _trace_least(self) -> None:
        """Traces the layouts that need the least memory, until one fits or the formulas know no better one."""
        least = min((plan.load for plan in self.plans), default=math.inf)
        while least > 1 and self._trace(self._ordered(self._load, below=least / _DOUBT), 1):
            if self.plans[-1].load >= least:
                break
            least = self.plans[-1].load
        if not self.plans:
            raise self._refusal or self.job.why_no_layout()

    def might_fit(self) -> bool:
        return any(self._load(layout) <= _DOUBT for layout in self._footprints)

    def most_growth(self) -> float:
        """By what factor the length could change, in the layout that allows most."""
        return max(map(self._growth, self._footprints), default=0)

    def roomiest(self) -> Plan | None:
        """Traces that layout."""
        return self.plans[-1] if self._trace(self._ordered(lambda layout: -self._growth(layout)), 1) else None

    def _load(self, layout: Layout) -> float:
        return self.machine.load(*map(sum, self._calibration.corrected(layout, self._footprints[layout])))

    def _growth(self, layout: Layout) -> float:
        device, host = self._calibration.corrected(layout, self._footprints[layout])
        return min(device.growth_within(self.machine.usable_bytes), host.growth_within(self.machine.usable_host_bytes))

    def _untried(self) -> list[Layout]:
        traced = {plan.layout for plan in self.plans}
        return [layout for layout in self._footprints if layout not in traced]

    def _ordered(self, key: Callable[[Layout], float], below: float = math.inf) -> list[Layout]:
        values = {layout: key(layout) for layout in self._untried()}
        return sorted((layout for layout, value in values.items() if value < below), key=values.__getitem__)

    def _promising(self) -> Iterator[Layout]:
        """The fastest that may fit. Other ways to split the job come before small variations."""
        likely = [layout for layout in self._untried() if self._load(layout) <= _DOUBT]
        by_sizes: dict[tuple[int, ...], list[Layout]] = {}
        for layout in sorted(likely, key=self._seconds, reverse=True):
            by_sizes.setdefault(layout.sizes, []).append(layout)
        taken = Counter(plan.layout.sizes for plan in self.plans if plan.fits)
        while heads := [layouts[-1] for layouts in by_sizes.values() if layouts]:
            best = min(heads, key=lambda layout: self._seconds(layout) * _REPEATED_SPLIT ** taken[layout.sizes])
            yield by_sizes[best.sizes].pop()
            if best in self._footprints:  # so a run accepts it
                taken[best.sizes] += 1

    def _trace(self, layouts: Iterable[Layout], count: int) -> bool:
        """The first so many that a run accepts. Whether there were any."""
        runs = dict(islice(self._accepted(layouts), count))
        for layout, estimate in zip(runs, self._estimator.estimate(list(runs.values())), strict=True):
            self._calibration.learn(layout, self._footprints[layout], estimate)
            self.plans.append(_plan(self.job, layout, estimate, self._estimator))
        return bool(runs)

    def _accepted(self, layouts: Iterable[Layout]) -> Iterator[tuple[Layout, RunConfig]]:
        for layout in layouts:
            try:
                yield layout, self.job.run(self.job.flags(layout))
            except UsageError as error:
                self._refusal = self._refusal or error
                del self._footprints[layout]


def on_fewest_ranks(search: Search) -> Plan | None:
    """For a job that does not fit. The ranks are doubled until it does."""
    attempts = 0
    while 2 * search.job.ranks <= MOST_RANKS and attempts < _MOST_ATTEMPTS:
        try:
            search = search.with_ranks(2 * search.job.ranks)
        except UsageError:  # the one layout that is allowed cannot share the batch among so many
            return None
        if search.might_fit():
            attempts += 1
            with suppress(UsageError):  # no layout suits this number of ranks
                if plans := search.fastest(1):
                    return plans[0]
    return None


def at_longest(search: Search) -> Search | None:
    """The search at the longest length that fits, or None if none does."""
    limit = search.job.most_tokens or 2**31
    fitting, too_long = None, math.inf
    for _ in range(_MOST_ATTEMPTS):
        known = fitting.job.seq_length if fitting else 0
        length = min(_rounded(min(search.job.seq_length * search.most_growth(), too_long - 1)), limit)
        if length <= known and search is not fitting and fitting:  # the last trace has made the guess too careful
            length = _rounded((known + too_long) / 2)
        if length <= known:
            break
        search = search.with_length(length)
        if (plan := search.roomiest()) and plan.fits:
            fitting = search
        else:
            too_long = length
    return fitting


def _rounded(length: float) -> int:
    """Down."""
    whole = max(0, int(length))
    step = max(1, (1 << whole.bit_length()) // (2 * _LENGTH_STEPS))
    return whole // step * step


def _plan(job: Job, layout: Layout, estimate: Estimate, estimator: Estimator) -> Plan:
    return Plan(
        layout=layout,
        flags=[*job.length_flags(), *job.flags(layout)],
        ranks=job.ranks,
        seq_length=job.seq_length,
        estimate=estimate,
        load=estimator.machine.load(estimate.peak_bytes, estimate.host_bytes),
    )
