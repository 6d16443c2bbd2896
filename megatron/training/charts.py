"""Where a run's scalars are drawn: TensorBoard, and Weights & Biases."""

from collections.abc import Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megatron.config.run import LoggingConfig, RunConfig
from megatron.errors import UsageError


class Charts:
    """Only the active rank draws. Both libraries are slow to import, so they are loaded when asked for."""

    def __init__(self, run: RunConfig, active: bool) -> None:
        options = run.logging
        if options.uses_wandb and not find_spec("wandb"):
            raise UsageError("--wandb-project needs Weights & Biases; run `pip install wandb`, or remove the flag")
        self.tensorboard: Any = _open_tensorboard(options) if active and options.tensorboard_dir else None
        self.wandb: Any = _open_wandb(run) if active and options.uses_wandb else None

    def draw(
        self, scalars: Mapping[str, float], iteration: int, samples: int | None = None, tokens: int | None = None
    ) -> None:
        """Against each measure of progress that is given. Weights & Biases lets its user choose the axis."""
        for suffix, position in (("", iteration), (" vs samples", samples), (" vs tokens", tokens)):
            if position is not None:
                self.draw_against({tag + suffix: value for tag, value in scalars.items()}, position)
        if self.wandb:
            self.wandb.log(dict(scalars), step=iteration)

    def draw_against(self, scalars: Mapping[str, float], position: int) -> None:
        if self.tensorboard:
            for tag, value in scalars.items():
                self.tensorboard.add_scalar(tag, value, position)

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()
        self.tensorboard = self.wandb = None


def _open_tensorboard(options: LoggingConfig) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    try:
        return SummaryWriter(options.tensorboard_dir, max_queue=options.tensorboard_queue_size)
    except OSError as error:
        raise UsageError(f"--tensorboard-dir {options.tensorboard_dir} cannot be written: {error}") from error


def _open_wandb(run: RunConfig) -> Any:
    import wandb

    options = run.logging
    folder = Path(options.wandb_save_dir or run.checkpoint.save or ".")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        wandb.init(
            dir=folder, project=options.wandb_project or None, name=options.wandb_exp_name or None, config=asdict(run)
        )
    except (OSError, wandb.Error) as error:
        raise UsageError(
            f"Weights & Biases cannot start in {folder}: {error}; WANDB_MODE=offline needs no account"
        ) from error
    return wandb
