"""`pretrain`: a script's providers as a task of the one training loop."""

import atexit
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megatron.checkpointing.source import Source
from megatron.compat import initialize
from megatron.compat.global_vars import get_args, get_globals, get_timers, get_tokenizer
from megatron.compat.utils import print_rank_0
from megatron.config import ModelConfig, arguments
from megatron.config.run import RunConfig
from megatron.data.batch import Batch
from megatron.errors import UsageError
from megatron.model import GPTModel, GPTModelPipe
from megatron.model.unsupported import refuse
from megatron.parallel import Mesh, launch
from megatron.parallel.initialization import Initializer
from megatron.parallel.stage import Stage
from megatron.planning.warning import pointing_to_plan, warn_if_too_large
from megatron.training.loop import Trainer
from megatron.training.memory import share_one_heap
from megatron.training.model_tensors import ModelTensors, cast_own_parameters
from megatron.training.saving import destination_locked
from megatron.training.starting_point import find_checkpoint, find_gpt
from megatron.training.task import Loss, Task, mean_loss

ModelProvider = Callable[..., nn.Module]
NonLossFunction = Callable[[list[Any], int, Any], object]  # of the collected data, the iteration and the writer


def pretrain(
    train_valid_test_dataset_provider: Callable[[list[int]], Sequence[Any]],
    model_provider: ModelProvider,
    model_type: Any,
    forward_step_func: Callable[[Iterator[Any], nn.Module], tuple[Any, Callable[[Any], Loss]]],
    process_non_loss_data_func: NonLossFunction | None = None,
    extra_args_provider: arguments.ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    data_post_process: Any = None,
    external_args: Mapping[str, Any] | None = None,
) -> list[nn.Module]:
    """Train, and give this rank's stages. An early exit ends the program.

    `data_post_process` belongs to DeepSpeed's data_efficiency, which is refused.
    """
    args = initialize.parse(extra_args_provider, args_defaults, external_args)
    refuse(model_type=model_type)
    if args.calculate_per_token_loss:
        raise UsageError(
            "--calculate-per-token-loss cannot weigh a script's own loss; "
            "remove it, or use `python -m megatron pretrain`"
        )
    checkpoint = find_checkpoint(arguments.checkpoint_config(args), args.skip_train)
    if not dist.is_initialized():
        atexit.register(_leave)
    share_one_heap()
    mesh = initialize.start(args, checkpoint)
    # The file may be partial, and some scripts hand this to DeepSpeed.
    args.model_type, args.deepspeed_config = model_type, args.deepspeed_config_dict
    run = arguments.run_config_from_args(args)
    providers = Providers(train_valid_test_dataset_provider, model_provider, forward_step_func)
    if process_non_loss_data_func and args.tensorboard_dir:
        providers = replace(providers, non_loss_data=process_non_loss_data_func)
    elif process_non_loss_data_func:
        print_rank_0("> warning: process_non_loss_data_func is not called, since it needs --tensorboard-dir")
    with destination_locked(run, mesh), pointing_to_plan(mesh):
        trainer = Trainer(run, mesh, checkpoint, ScriptTask(run, providers), warn_if_too_large)
        is_finished = trainer.fit()
    dist.barrier()
    if not is_finished:
        sys.exit(0)
    return trainer.stages


def _leave() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # after a failure, NCCL would wait for the others
        dist.destroy_process_group()


def get_model(
    model_provider_func: ModelProvider, model_type: Any = None, wrap_with_ddp: bool = False
) -> list[nn.Module]:
    """This rank's model, on its device, for a script with a loop of its own."""
    refuse(model_type=model_type)
    if wrap_with_ddp:
        raise UsageError("get_model does not wrap; call Mesh.default().reduce_gradients(model) after backward")
    with torch.device(launch.local_device()):
        model = _provided(model_provider_func, Stage.on(Mesh.default()))
    cast_own_parameters(model, find_gpt(model).config.params_dtype)
    ModelTensors(model, Mesh.default()).make_alike()
    return [model]


def _provided(provider: ModelProvider, stage: Stage) -> nn.Module:
    model = provider(pre_process=stage.is_first, post_process=stage.is_last)
    gpt, mesh = find_gpt(model), stage.mesh
    if mesh.cp > 1 and not isinstance(gpt, GPTModelPipe):
        raise UsageError(
            "--context-parallel-size gives a rank several blocks of a sequence, and a script's get_batch cuts out one; "
            "remove it, or use GPTModelPipe or `python -m megatron pretrain`, which cut their own"
        )
    chunk, length = gpt.config.chunk_size, get_args().seq_length
    if chunk and length and length % chunk and stage.is_first and not isinstance(gpt, GPTModelPipe):
        print_rank_0(
            f"> warning: --ds-sequence-parallel-fpdt-chunk-size {chunk} does not divide --seq-length {length}. "
            "FPDT_InputConstruct then pads to a whole chunk, which fails with masks and beyond learned positions"
        )
    if gpt.config.sequence_parallel and mesh.tp > 1 and not isinstance(gpt, GPTModelPipe):
        if mesh.sp > 1 and not gpt.config.chunk_size:
            raise UsageError(
                "--sequence-parallel with --ds-sequence-parallel-size makes Megatron-DeepSpeed's get_batch take the "
                "wrong tokens; remove one, or use GPTModelPipe or `python -m megatron pretrain`, which cut their own"
            )
        if mesh.sp == 1:
            gpt.register_forward_pre_hook(_gather_ids, with_kwargs=True)
    if not isinstance(gpt, GPTModelPipe):
        _check_curriculum_divides(chunk or (mesh.tp if gpt.config.sequence_parallel and mesh.tp > 1 else mesh.sp))
    return model


def _check_curriculum_divides(unit: int) -> None:
    """Otherwise the script would fail only at the iteration that has such a length."""
    curriculum = get_args().deepspeed_curriculum
    if curriculum and (uneven := [length for length in curriculum.lengths() if length % unit]):
        raise UsageError(
            f"curriculum_learning has a length of {uneven[0]}, but in this layout a script's get_batch needs multiples "
            f"of {unit}; change difficulty_step, or use GPTModelPipe or `python -m megatron pretrain`"
        )


def _gather_ids(
    model: GPTModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Under --sequence-parallel, scripts cut the ids and positions by TP rank. The model does that itself."""
    call = inspect.signature(model.forward).bind(*args, **kwargs)
    given, ranks = call.arguments, model.mesh.tp_group
    flags = get_args()
    whole = flags.curriculum_seqlen if flags.curriculum_learning_legacy else flags.seq_length
    if given.get("labels") is not None:
        whole = given["labels"].size(-1)
    for name in ("input_ids", "position_ids"):
        if given.get(name) is not None and given[name].size(-1) * ranks.size == whole:
            given[name] = ranks.all_gather(given[name].T).T
    return call.args, call.kwargs


@contextmanager
def _run_unchanged(run: RunConfig) -> Iterator[None]:
    """The loop has read these settings by the time a provider runs."""
    sections = run.parallel, run.optimizer, run.schedule, run.loop, run.checkpoint, run.logging
    names = ["seq_length", "num_workers", "dataloader_type"]
    for section in sections:
        names += [field.name for field in fields(section)]
    before = {name: getattr(get_args(), name) for name in names}
    yield
    if changed := [f"args.{name}" for name, value in before.items() if getattr(get_args(), name) != value]:
        raise UsageError(f"a provider changed {', '.join(changed)}, which is too late; give pretrain external_args")


def _check_same_samples(datasets: Sequence[Any]) -> None:
    """The first stage takes the ids from its own dataset, and the last the labels from another."""
    ranks = Mesh.default().pp_group
    if ranks.size > 1:
        found = ranks.gather_objects(repr([data is not None and (len(data), data[0]) for data in datasets]))
        if len(set(found)) > 1:
            raise UsageError(
                "the dataset provider gave the pipeline's stages different samples; seed it from args.seed"
            )


@dataclass(frozen=True)
class Providers:
    datasets: Callable[[list[int]], Sequence[Any]]
    model: ModelProvider
    forward_step: Callable[[Iterator[Any], nn.Module], tuple[Any, Callable[..., Loss]]]
    non_loss_data: NonLossFunction | None = None


class ScriptTask(Task):
    has_own_loop = False  # whether the script takes the steps, and keeps the counts in `args`

    def __init__(self, run: RunConfig, providers: Providers) -> None:
        super().__init__(run, get_tokenizer(), get_timers())
        self._providers = providers
        self._gpts: dict[nn.Module, GPTModel] = {}
        self._non_loss_data: list[Any] = []  # of this evaluation

    def config(self, checkpoint: Source | None) -> ModelConfig:
        """The script may change it, so it is the built model that is compared with the checkpoint."""
        return arguments.core_transformer_config_from_args(get_args())

    def datasets(self, samples: tuple[int, int, int]) -> Sequence[Any]:
        with _run_unchanged(self.run):
            provided = self._providers.datasets(list(samples))
        found = []
        for data, count in zip(provided, samples, strict=True):
            is_used = count > 0 and data is not None and len(data) > 0
            found.append(data if is_used else None)
        if samples[0] and found[0] is None:
            raise UsageError("the script's dataset provider gave no training data; check --data-path and --split")
        _check_same_samples(found)
        args = get_args()
        args.do_train, args.do_valid, args.do_test = (data is not None for data in found)
        return found

    def model(self, config: ModelConfig, stage: Stage, initializer: Initializer) -> nn.Module:
        with _run_unchanged(self.run), stage.active(), initializer.as_default():
            model = _provided(self._providers.model, stage)
        self._gpts[model] = gpt = find_gpt(model)
        if self._providers.non_loss_data and isinstance(model, GPTModelPipe):
            raise UsageError(
                "process_non_loss_data_func needs the forward step's loss function, which GPTModelPipe does not call; "
                "add --no-pipeline-parallel, or leave it out"
            )
        if gpt.config.has_experts and stage.count > 1 and self.adds_balance_loss(model):
            raise UsageError(
                "a script's loss function runs on the last pipeline stage, and would leave out the balance loss of the "
                "others' experts; remove --pipeline-model-parallel-size, or use GPTModelPipe or "
                "`python -m megatron pretrain`"
            )
        return model

    def loss(self, batches: Iterator[Any], model: nn.Module) -> Loss:
        stage = self._gpts[model].stage
        with stage.active():
            if isinstance(model, GPTModelPipe):
                prepare = getattr(model, "_megatron_batch_fn", lambda batch: batch)
                (tokens, positions, mask), (labels, loss_mask) = prepare(next(batches))
                return mean_loss(model, Batch(tokens, labels, loss_mask, positions, mask)), {}
            output, loss_func = self._providers.forward_step(batches, model)
            if stage.is_last and self._providers.non_loss_data and not model.training:
                self._collect(loss_func, output)
            return loss_func(output) if stage.is_last else (output, {})

    def _collect(self, loss_func: Callable[..., Any], output: Any) -> None:
        """From an evaluation's first global batch."""
        args = get_args()
        if len(self._non_loss_data) < args.global_batch_size // (args.micro_batch_size * args.data_parallel_size):
            self._non_loss_data.append(loss_func(output, non_loss_data=True))

    def evaluated(self, trainer: Trainer) -> None:
        collected, self._non_loss_data = self._non_loss_data, []
        if self._providers.non_loss_data and trainer.is_printer:
            self._providers.non_loss_data(collected, trainer.progress.iteration, trainer.log.charts.tensorboard)

    def adds_balance_loss(self, model: nn.Module) -> bool:
        return not isinstance(model, GPTModelPipe)  # a forward step gets it from the model, and adds it itself

    def expect_length(self, length: int) -> None:
        """The samples are cut already, so a script that cuts them to this length changes nothing."""
        super().expect_length(length)
        get_args().curriculum_seqlen = length

    def observe(self, trainer: Trainer) -> None:
        get_globals().trainer = trainer
        progress = trainer.progress
        vars(get_args()).update(
            train_iters=trainer.schedule.train_iters,
            iteration=progress.iteration,
            curr_iteration=progress.iteration,
            consumed_train_samples=progress.consumed_samples,
            consumed_train_tokens=progress.consumed_tokens,
            consumed_valid_samples=progress.consumed_valid_samples,
        )
