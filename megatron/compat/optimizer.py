"""The optimizer and the scheduler of a script's own loop, as views of a `Trainer`'s engine and schedule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron.compat.global_vars import get_args
from megatron.config import arguments
from megatron.errors import UsageError
from megatron.kernels.dropout import derive_seed
from megatron.parallel import Mesh
from megatron.training.engine import Update
from megatron.training.loop import Trainer
from megatron.training.schedule import Schedule


class MegatronOptimizer:
    """`step` sums the gradients over the ranks, clips them, updates the weights and clears the gradients."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.last_update: Update | None = None
        self._is_seeded = self._has_gradients = False
        set_rates(self, get_args().lr, get_args().weight_decay)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The decayed parameters, then the others."""
        return self.trainer.engine.param_groups

    @property
    def cur_scale(self) -> float:
        return self.trainer.engine.loss_scale

    def get_loss_scale(self) -> Tensor:
        return torch.tensor([float(self.cur_scale)], device=self.trainer.device)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.trainer.engine.scaled(loss)

    def run_model(self, forward: Any, *inputs: Any, **options: Any) -> Any:
        """ZeRO must see a forward pass to follow its backward pass."""
        if self.trainer.mesh.pp > 1:
            raise UsageError("a pipeline's stages run under a schedule; call the model's train_batch")
        if torch.is_grad_enabled():
            self.seed_iteration()
        if self.trainer.engine.keeps_plain_gradients and not get_args().deepspeed:
            result = forward(*inputs, **options)  # at stage 0 the engine would refuse a tensor's own `backward`
        else:
            result = self.trainer.engine(0, lambda _: forward(*inputs, **options))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and each.requires_grad:
                each.register_hook(self._note_backward)
        return result

    def _note_backward(self, grad: Tensor) -> None:
        self._has_gradients = True

    def seed_iteration(self) -> None:
        """As `pretrain` does, so that dropout is the same there and after a resume."""
        if not self._is_seeded:
            progress = self.trainer.progress
            torch.manual_seed(derive_seed(progress.dropout_seed, "iteration", progress.iteration))
            self._is_seeded = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self._has_gradients:
            return
        if not self.trainer.engine.keeps_plain_gradients:
            raise UsageError(
                "zero_grad cannot discard gradients under ZeRO or in half precision; call it before backward or after "
                "step, which skips gradients that are not finite"
            )
        self.trainer.engine.model.zero_grad(set_to_none)

    def reduce_model_grads(self, args: object = None, timers: object = None) -> None:
        """`step` does it."""

    def gather_model_params(self, args: object = None, timers: object = None) -> None:
        """`step` has done it."""

    def step(self, args: object = None, timers: object = None) -> tuple[bool, float | None, None]:
        """Whether the update was made, the gradient's norm before clipping, and None for the count of zeros."""
        decayed, others = self.param_groups
        if decayed["lr"] != others["lr"] or others["weight_decay"]:
            raise UsageError("param_groups must have one lr, and the second no weight_decay; or use torch's optimizer")
        self.last_update = update = self.trainer.engine.step(decayed["lr"], decayed["weight_decay"])
        self.trainer.progress.iteration += 1
        self._is_seeded = self._has_gradients = False
        return not update.skipped, None if update.skipped else update.grad_norm, None


def set_rates(optimizer: Any, learning_rate: float, weight_decay: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_mult", 1.0)
        group["weight_decay"] = weight_decay * group.get("wd_mult", float(group.get("decays", True)))


class OptimizerParamScheduler:
    """Writes the schedule's learning rate and weight decay into the optimizer's groups."""

    def __init__(self, optimizer: Any, schedule: Schedule) -> None:
        self.optimizer, self._schedule = optimizer, schedule
        self.apply()

    def apply(self) -> None:
        set_rates(self.optimizer, self.get_lr(), self.get_wd())

    def get_lr(self) -> float:
        return self._schedule.learning_rate

    def get_wd(self) -> float:
        return self._schedule.weight_decay

    def step(self, increment: int, token_num: int | None = None) -> None:
        """After an update on `increment` samples."""
        self._schedule.advance(increment, get_args().consumed_train_tokens if token_num is None else token_num)
        self.apply()

    def state_dict(self) -> dict[str, Any]:
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._schedule.load_state_dict(state)
        self.apply()


def get_optimizer_param_scheduler(optimizer: MegatronOptimizer | torch.optim.Optimizer) -> OptimizerParamScheduler:
    """The schedule that the flags describe."""
    if isinstance(optimizer, MegatronOptimizer):
        return OptimizerParamScheduler(optimizer, optimizer.trainer.schedule)
    run = arguments.run_config_from_args(get_args())
    schedule = Schedule(run.schedule, run.data.seq_length, Mesh.default().dp)
    get_args().train_iters = schedule.train_iters
    return OptimizerParamScheduler(optimizer, schedule)
