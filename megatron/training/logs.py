"""The log lines and the charts of a run, in Megatron-DeepSpeed's formats."""

import math
import resource
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from megatron.config.run import RunConfig
from megatron.training.charts import Charts
from megatron.training.sizes import flops_per_token

LOSS = "lm loss"


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """One iteration, applied or skipped. The counts include it."""

    iteration: int
    consumed_samples: int
    consumed_tokens: int
    batch_size: int
    loss: float
    grad_norm: float
    loss_scale: float
    learning_rate: float  # for the next update
    skipped: bool
    seconds: float
    params_norm: float | None = None
    # "variance_l2" is drawn as optimizer/variance_l2.
    optimizer_stats: Mapping[str, float] = field(default_factory=dict)
    named_losses: Mapping[str, float] = field(default_factory=dict)  # what a script logs in place of `loss`
    statistics: Mapping[str, float] = field(default_factory=dict)  # logged beside the losses, whatever their sign
    # None if every sample has --seq-length tokens.
    tokens: int | None = None
    sample_length: int | None = None

    @property
    def losses(self) -> Mapping[str, float]:
        return self.named_losses or {LOSS: self.loss}


class TrainingLog:
    """Only the active rank prints or writes; on the others every call does nothing."""

    def __init__(self, run: RunConfig, *, train_iters: int, active: bool) -> None:
        self._run = run
        self._train_iters = train_iters
        self._active = active
        self._interval: list[StepReport] = []
        self.charts = Charts(run, active)

    def step(self, report: StepReport) -> None:
        if not self._active:
            return
        options = self._run.logging
        self._interval.append(report)
        position = (report.iteration, report.consumed_samples, report.consumed_tokens)
        if options.writes_scalars and report.iteration % options.tensorboard_log_interval == 0:
            self.charts.draw(self._step_scalars(report), *position)
            self._draw_extras(report)
        if report.iteration % options.log_interval == 0:
            seconds = sum(step.seconds for step in self._interval)
            print(self._line(report, seconds), flush=True)
            if options.log_timers_to_tensorboard:
                self.charts.draw({"iteration-time/iteration-time": seconds / len(self._interval)}, *position)
            self._interval.clear()

    def validation(
        self,
        loss: float | Mapping[str, float],
        *,
        iteration: int,
        consumed_samples: int,
        consumed_tokens: int,
        samples: int | None,
        split: str,
        statistics: Mapping[str, float] | None = None,
    ) -> None:
        """`split` is "validation" or "test". Without `samples` the line does not name the draw."""
        if not self._active:
            return
        draw = "" if samples is None else f" on {samples}-sample draw from {split} set"
        line, scalars = f" validation loss at iteration {iteration}{draw} | ", {}
        for name, value in (loss if isinstance(loss, Mapping) else {LOSS: loss}).items():
            perplexity = math.exp(min(value, 20))
            line += f"{name} value: {value:.6E} | {name} PPL: {perplexity:.6E} | "
            scalars[f"lm-loss-validation/{name} {split}"] = value
            if self._run.logging.log_validation_ppl_to_tensorboard:
                scalars[f"lm-loss-validation/{name} {split} ppl"] = perplexity
        for name, value in (statistics or {}).items():
            line += f"{name}: {value:.6E} | "
            scalars[f"lm-loss-validation/{name} {split}"] = value
        print(line, flush=True)
        self.charts.draw(scalars, iteration, consumed_samples, consumed_tokens)

    def close(self) -> None:
        self.charts.close()

    def _line(self, last: StepReport, seconds: float) -> str:
        steps, seq_length = self._interval, self._run.data.seq_length
        losses = [step.losses for step in steps if not step.skipped]
        statistics = _means([step.statistics for step in steps if not step.skipped])
        tokens = [step.tokens or step.batch_size * seq_length for step in steps]
        flops = sum(
            count * flops_per_token(self._run.model, step.sample_length or seq_length)
            for count, step in zip(tokens, steps, strict=True)
        )
        per_second = 1 / seconds if seconds else math.inf
        per_rank_second = per_second / self._run.parallel.world_size
        fields = [
            f"iteration {last.iteration:8d}/{self._train_iters:8d}",
            f"consumed samples: {last.consumed_samples:12d}",
            f"consumed tokens: {last.consumed_tokens:12d}",
            f"elapsed time per iteration (ms): {1000 * seconds / len(steps):.1f}",
            f"learning rate: {last.learning_rate:.3E}",
            f"global batch size: {last.batch_size:5d}",
            *(f"{name}: {mean:.6E}" for name, mean in _means(losses).items() if mean > 0),
            *(f"{name}: {mean:.6E}" for name, mean in statistics.items()),
            f"loss scale: {last.loss_scale:.1f}",
            f"grad norm: {last.grad_norm:.3f}",
            "" if last.params_norm is None else f"params norm: {last.params_norm:.3f}",
            f"curriculum seqlen: {last.sample_length:5d}" if self._run.schedule.deepspeed_curriculum else "",
            f"actual seqlen: {last.sample_length or seq_length:5d}",
            f"number of skipped iterations: {len(steps) - len(losses):3d}",
            f"number of nan iterations: {sum(not math.isfinite(step.loss) for step in steps):3d}",
            f"samples per second: {sum(step.batch_size for step in steps) * per_second:.3f}",
            f"tokens per gpu per second (tgs): {sum(tokens) * per_rank_second:.3f}",
            f"TFLOPs: {flops * per_rank_second / 1e12:.2f}",
        ]
        return "".join(f" {text} |" for text in fields if text)

    def _step_scalars(self, report: StepReport) -> dict[str, float]:
        run, options = self._run, self._run.logging
        scalars = {
            **{f"lm-loss-training/{name}": value for name, value in {**report.losses, **report.statistics}.items()},
            "grad-norm/grad-norm": report.grad_norm,
            "seqlen/actual_seq_length": report.sample_length or run.data.seq_length,
        }
        if run.schedule.deepspeed_curriculum:
            scalars["seqlen/curriculum_seqlen"] = scalars["seqlen/actual_seq_length"]
        for name, value, wanted in (
            ("learning-rate", report.learning_rate, options.log_learning_rate_to_tensorboard),
            ("batch-size", report.batch_size, options.log_batch_size_to_tensorboard),
            ("loss-scale", report.loss_scale, options.log_loss_scale_to_tensorboard and run.model.fp16),
            ("world-size", run.parallel.world_size, options.log_world_size_to_tensorboard),
            ("params-norm", report.params_norm, True),
        ):
            if wanted and value is not None:
                scalars[f"{name}/{name}"] = value
        return scalars

    def _draw_extras(self, report: StepReport) -> None:
        """The scalars that do not have all three axes."""
        charts, options = self.charts, self._run.logging
        for unit, count in (("samples", report.consumed_samples), ("tokens", report.consumed_tokens)):
            charts.draw_against({f"steps-vs-{unit}/y=steps,x={unit}": report.iteration}, count)
            charts.draw({f"steps-vs-{unit}/y={unit},x=steps": count}, report.iteration)
        if options.log_optimizer_states_to_tensorboard:
            norms = {f"optimizer/{name}": value for name, value in report.optimizer_stats.items()}
            charts.draw(norms, report.iteration, tokens=report.consumed_tokens)
        if options.log_memory_to_tensorboard:
            charts.draw(_memory(), report.iteration)


def _means(steps: Sequence[Mapping[str, float]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for named in steps:
        for name, value in named.items():
            by_name[name].append(value)
    return {name: sum(found) / len(found) for name, found in by_name.items()}


def _memory() -> dict[str, int]:
    if not torch.cuda.is_initialized():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {"mem-reserved-bytes": peak if sys.platform == "darwin" else 1024 * peak}
    return {
        "mem-reserved-bytes": torch.cuda.memory_reserved(),
        "mem-allocated-bytes": torch.cuda.memory_allocated(),
        "mem-allocated-count": torch.cuda.memory_stats().get("allocation.all.current", 0),
    }
