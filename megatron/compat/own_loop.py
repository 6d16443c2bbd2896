"""`setup_model_and_optimizer`: a `Trainer` without data, whose steps a script takes itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from megatron.compat.global_vars import get_args, get_current_global_batch_size, get_globals, get_num_microbatches
from megatron.compat.optimizer import (
    MegatronOptimizer,
    OptimizerParamScheduler,
    get_optimizer_param_scheduler,
    set_rates,
)
from megatron.compat.training import ModelProvider, Providers, ScriptTask
from megatron.compat.wrappers import Wrapper
from megatron.config import ModelConfig, arguments
from megatron.config.run import CheckpointConfig, OptimizerConfig, RunConfig
from megatron.errors import UsageError
from megatron.model import GPTModelPipe
from megatron.model.unsupported import refuse
from megatron.parallel import Mesh
from megatron.parallel.initialization import Initializer
from megatron.parallel.stage import Stage
from megatron.training.batches import GlobalBatch
from megatron.training.loop import Trainer
from megatron.training.model_tensors import ModelTensors
from megatron.training.optimizers import build_optimizer, check_optimizer, parameter_groups
from megatron.training.starting_point import find_checkpoint


def setup_model_and_optimizer(
    model_provider_func: ModelProvider,
    model_type: Any = None,
    no_wd_decay_cond: None = None,
    scale_lr_cond: None = None,
    lr_mult: float = 1.0,
    teacher: bool = False,
    data_post_process: Any = None,
    build_train_valid_test_datasets_provider: Any = None,
) -> tuple[list[nn.Module], MegatronOptimizer, OptimizerParamScheduler]:
    """The model in a list, its optimizer and its scheduler, resumed from --load. It sets `args.iteration`.

    The last two arguments belong to DeepSpeed's data-efficiency library, whose flags are refused.
    """
    refuse(model_type=model_type)
    _refuse_groups(no_wd_decay_cond=no_wd_decay_cond, scale_lr_cond=scale_lr_cond, lr_mult=lr_mult != 1)
    if teacher:
        raise UsageError("teacher=True is not supported; load a teacher with megatron.from_pretrained")
    args, run = get_args(), _own_run()
    args.model_type, args.deepspeed_config = model_type, args.deepspeed_config_dict
    checkpoint = find_checkpoint(run.checkpoint, run.loop.skip_train)
    get_globals().checkpoint = checkpoint
    trainer = _OwnTrainer(run, Mesh.default(), checkpoint, _OwnTask(run, model_provider_func))
    optimizer = MegatronOptimizer(trainer)
    scheduler = get_optimizer_param_scheduler(optimizer)
    (model,) = trainer.stages
    if trainer.mesh.pp > 1 and not isinstance(model, GPTModelPipe):
        raise UsageError("in a pipeline, a loop of your own needs GPTModelPipe and its train_batch; or use `pretrain`")
    wrapped = DeepSpeedModel(model, optimizer, scheduler) if args.deepspeed else TrainedModel(model, optimizer)
    return [wrapped], optimizer, scheduler


def get_megatron_optimizer(
    model: Sequence[nn.Module], no_weight_decay_cond: None = None, scale_lr_cond: None = None, lr_mult: float = 1.0
) -> MegatronOptimizer | torch.optim.Optimizer:
    """For the result of `get_model`. With --deepspeed it is torch's, to be given to `deepspeed.initialize`."""
    _refuse_groups(no_weight_decay_cond=no_weight_decay_cond, scale_lr_cond=scale_lr_cond, lr_mult=lr_mult != 1)
    args, mesh = get_args(), Mesh.default()
    if not isinstance(model, list | tuple) or len(model) != 1 or isinstance(model[0], TrainedModel):
        raise UsageError("get_megatron_optimizer takes the list that get_model gives")
    (module,) = model
    if args.deepspeed:
        config = arguments.section(OptimizerConfig, args)
        check_optimizer(config)
        groups = parameter_groups(module, ModelTensors(module, mesh).parameters())
        plain = build_optimizer(groups, config)
        set_rates(plain, args.lr, args.weight_decay)
        return plain

    run = _own_run()
    if run.optimizer.zero_stage == 3:
        raise UsageError("--zero-stage 3 partitions a model while it is built; use setup_model_and_optimizer")
    run = replace(run, checkpoint=CheckpointConfig())  # the script loads and saves
    counts = {name: value for name, value in vars(args).items() if name == "iteration" or name.startswith("consumed_")}
    optimizer = MegatronOptimizer(_OwnTrainer(run, mesh, None, _BuiltTask(run, lambda: module)))
    vars(args).update(counts)
    # The script goes on calling the module that it holds.
    module.forward = update_wrapper(partial(optimizer.run_model, module.forward), module.forward)
    return optimizer


def _refuse_groups(**given: object) -> None:
    for name, value in given.items():
        if value:
            raise UsageError(
                f"{name} is not supported: all parameters have one learning rate, and only matrices are decayed; "
                "leave it out, or give get_model's model to a torch optimizer with groups of your own"
            )


def _own_run() -> RunConfig:
    args, mesh = get_args(), Mesh.default()
    refused = {
        "--async-save": args.async_save,
        "--calculate-per-token-loss": args.calculate_per_token_loss,
        "--num-layers-per-virtual-pipeline-stage": args.virtual_pipeline_model_parallel_size,
        "The curriculum": args.curriculum_learning_legacy,
        "--pipeline-model-parallel-size without --deepspeed": mesh.pp > 1 and not args.deepspeed,
        "--moe-expert-parallel-size without --deepspeed": mesh.ep > 1 and not args.deepspeed,
    }
    for name, is_asked in refused.items():
        if is_asked:
            raise UsageError(f"{name} works in `pretrain`, but not with this optimizer in a loop of your own")
    return arguments.run_config_from_args(args)


class _OwnTask(ScriptTask):
    has_own_loop = True

    def __init__(self, run: RunConfig, provider: ModelProvider) -> None:
        super().__init__(run, Providers(lambda _: (), provider, _no_forward_step))

    def datasets(self, samples: tuple[int, int, int]) -> Sequence[Any]:
        return None, None, None


class _BuiltTask(_OwnTask):
    def model(self, config: ModelConfig, stage: Stage, initializer: Initializer) -> nn.Module:
        return self._providers.model()


def _no_forward_step(batches: Iterator[Any], model: nn.Module) -> Any:
    raise UsageError("train_batch needs a GPTModelPipe; call another model, and then its backward and step")


class _OwnTrainer(Trainer):
    def _report_missing_data(self) -> None:
        """The script reads the data."""


class TrainedModel(Wrapper):
    """The model without --deepspeed. The script divides each loss by the number of micro-batches."""

    def __init__(self, module: nn.Module, optimizer: MegatronOptimizer) -> None:
        super().__init__(module)
        self.optimizer = optimizer

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.optimizer.run_model(self.module, *inputs, **options)

    def zero_grad_buffer(self) -> None:
        self.optimizer.zero_grad()


class DeepSpeedModel(TrainedModel):
    """The model with --deepspeed, which has the training methods of DeepSpeed's engines."""

    def __init__(self, module: nn.Module, optimizer: MegatronOptimizer, scheduler: OptimizerParamScheduler) -> None:
        super().__init__(module, optimizer)
        self.lr_scheduler, self._trainer = scheduler, optimizer.trainer
        self._micro_batches = 0  # since the last update
        self._is_boundary: bool | None = None
        self._was_applied = False

    @property
    def device(self) -> torch.device:
        return self._trainer.device

    @property
    def global_steps(self) -> int:
        return self._trainer.progress.iteration

    def gradient_accumulation_steps(self) -> int:
        return get_num_microbatches()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on this decides whether `step` updates, and not the count of micro-batches."""
        self._is_boundary = is_boundary

    def backward(self, loss: Tensor) -> Tensor:
        """It divides the loss by the number of micro-batches."""
        self._trainer.engine.backward(loss, get_num_microbatches())
        self._micro_batches += 1
        return loss

    def step(self, lr_kwargs: Mapping[str, int] | None = None) -> None:
        """Once a global batch has been through `backward`, it steps the optimizer and the scheduler."""
        is_due = self._micro_batches >= get_num_microbatches() if self._is_boundary is None else self._is_boundary
        self._was_applied = False
        if is_due:
            self._update(lr_kwargs)

    def _update(self, lr_kwargs: Mapping[str, int] | None = None) -> None:
        self._was_applied, self._micro_batches = self.optimizer.step()[0], 0
        if self._was_applied:
            self.lr_scheduler.step(**(lr_kwargs or {"increment": get_current_global_batch_size()}))

    def train_batch(self, data_iter: Iterator[Any]) -> Tensor:
        """One update of a GPTModelPipe. Every rank reads its data-parallel rank's batches, and gets the mean loss."""
        if data_iter is None:
            raise UsageError("train_batch needs data_iter on every rank, since each stage makes its own masks")
        trainer, samples, length = self._trainer, get_current_global_batch_size(), get_args().seq_length
        self.optimizer.seed_iteration()
        batch = GlobalBatch([data_iter], get_num_microbatches(), samples, samples * length, length)
        losses = trainer.run_batch(batch, trains=True)
        self._update()
        return torch.tensor(trainer.mesh.pp_group.gather_objects(losses.read()[0])[-1], device=self.device)

    def was_step_applied(self) -> bool:
        return self._was_applied

    def get_global_grad_norm(self) -> float | None:
        update = self.optimizer.last_update
        return update.grad_norm if update else None
