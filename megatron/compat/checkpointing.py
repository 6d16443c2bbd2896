"""`save_checkpoint` and `load_checkpoint`, for the model of `pretrain` or of a script's own loop."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from megatron.checkpointing import hf_files, native
from megatron.checkpointing.lock import locked
from megatron.checkpointing.native import MASTER, NativeCheckpoint
from megatron.checkpointing.source import Source
from megatron.compat.global_vars import get_args, get_globals
from megatron.compat.optimizer import MegatronOptimizer, OptimizerParamScheduler
from megatron.compat.training import ScriptTask
from megatron.compat.utils import print_rank_0, unwrap_model
from megatron.config import arguments
from megatron.config.run import CheckpointConfig, TokenizerConfig
from megatron.errors import UsageError
from megatron.parallel import Mesh
from megatron.parallel.slices import Slice
from megatron.training import resume, zero
from megatron.training.departures import departures, departures_of_script
from megatron.training.frozen_base import FrozenBase
from megatron.training.loop import Trainer
from megatron.training.model_tensors import ModelTensors, kept_note, load_values, weight_slices
from megatron.training.new_words import new_words_note, with_new_words
from megatron.training.resume import check_destination, refuse_foreign_destination
from megatron.training.saving import Saver
from megatron.training.starting_point import check_same_model, find_checkpoint, find_gpt, with_adapter_of

Model = nn.Module | Sequence[nn.Module]
_COUNTS = {
    "consumed_train_samples": "consumed_samples",
    "consumed_train_tokens": "consumed_tokens",
    "consumed_valid_samples": "consumed_valid_samples",
}


def save_checkpoint(iteration: int, model: Model, optimizer: Any = None, opt_param_scheduler: Any = None) -> None:
    """To --save. A `Trainer`'s model is saved with its whole run; another with the optimizer and scheduler given."""
    args, stages, mesh = get_args(), _stages(model), Mesh.default()
    options = arguments.checkpoint_config(args)
    if not args.save:
        raise UsageError("save_checkpoint has nowhere to write; give --save")
    tokenizer = arguments.section(TokenizerConfig, args) if args.tokenizer_type else None
    files = _hf_files(tokenizer) if mesh.world.rank == 0 else {}
    if trainer := _trainer_of(stages, optimizer, opt_param_scheduler):
        run = replace(trainer.run, checkpoint=replace(options, async_save=False))
        saver = Saver(run, mesh, files, trainer.flags_model, trainer.saver.base, trainer.task.state)
        trainer.saver.wait()
        _claim_destination(options, iteration, mesh)
        progress = replace(trainer.progress, iteration=iteration)
        if isinstance(trainer.task, ScriptTask) and trainer.task.has_own_loop:
            progress = replace(progress, **{name: getattr(args, attribute) for attribute, name in _COUNTS.items()})
        (folder,) = saver.save(progress, trainer.schedule, trainer.engine, prunes=not trainer.skips)
        print_rank_0(f"> saved {folder}")
        return

    if args.no_save_optim:
        optimizer = None
    if optimizer is not None:
        _check_optimizer(optimizer, stages)
    state = {
        "tokenizer": asdict(tokenizer) if tokenizer else None,
        "script": _script_state(optimizer, opt_param_scheduler),
    }
    tensors = ModelTensors(stages, mesh)
    tensors.refuse_split()
    tensors.warn_of_unequal_buffers()
    config, slices = find_gpt(stages[0]).config, _slices(tensors, optimizer)
    if options.async_save:
        raise UsageError("--async-save works only within `pretrain`; remove it")
    _claim_destination(options, iteration, mesh)
    # Weights that have diverged must not displace the ones to go back to.
    keep = options.keep_checkpoints if options.keep_checkpoints and _is_finite(stages, mesh) else None
    folder = native.save(Path(args.save), iteration, config, slices, state, mesh.world, files, keep=keep)
    print_rank_0(f"> saved {folder}")


def _script_state(optimizer: Optimizer | None, scheduler: Any) -> dict[str, Any]:
    """What the manifest says of a script's own loop."""
    state = {name: getattr(get_args(), attribute) for attribute, name in _COUNTS.items()}
    state["optimizer"] = _settings(optimizer) if optimizer else None
    state["scheduler"] = scheduler.state_dict() if scheduler else None
    try:
        json.dumps(state)
    except TypeError as error:
        raise UsageError(f"the optimizer's settings and the scheduler's state must be plain values: {error}") from error
    return state


def _claim_destination(options: CheckpointConfig, iteration: int, mesh: Mesh) -> None:
    """At a script's first save to a folder: lock it until the script ends, and check it as `pretrain` does."""
    shared, root = get_globals(), Path(str(options.save))
    if root.resolve() in shared.destinations:
        return
    refuse_foreign_destination(root)
    with ExitStack() as stack:
        stack.enter_context(locked(root, mesh.world))
        if not (shared.trainer and shared.trainer.run.checkpoint.save == options.save):  # which has checked it
            resumed = shared.checkpoint.iteration if shared.checkpoint else 0
            start = 0 if options.finetune else min(resumed, iteration)
            check_destination(options, shared.checkpoint, start, mesh.world)
        shared.locks.enter_context(stack.pop_all())
    shared.destinations.add(root.resolve())


def _is_finite(stages: nn.ModuleList, mesh: Mesh) -> bool:
    """The weights on all ranks, and their gradients where they have any."""
    verdicts = []
    for parameter in stages.parameters():
        with zero.gathered([parameter]):
            verdicts += [tensor.isfinite().all() for tensor in (parameter, parameter.grad) if tensor is not None]
    return all(mesh.world.gather_ints(int(all(verdicts))))


def load_checkpoint(
    model: Model,
    optimizer: Any = None,
    opt_param_scheduler: Any = None,
    load_arg: str = "load",
    strict: bool = True,
    load_only_weights: bool = False,
) -> int:
    """From --load, in any format and layout. It gives the iteration, which is 0 if only weights were taken."""
    args, stages, mesh = get_args(), _stages(model), Mesh.default()
    trainer = _trainer_of(stages, optimizer, opt_param_scheduler)
    options = replace(arguments.checkpoint_config(args), load=getattr(args, load_arg))
    takes_weights = options.finetune or load_only_weights
    is_there = options.load and any(Path(options.load).glob("[!.]*"))
    checkpoint = find_checkpoint(options, only_evaluates=bool(is_there) and (takes_weights or optimizer is None))
    if checkpoint is None:
        print_rank_0(f"> {options.load} holds no checkpoint yet; starting from random weights")
        return 0
    config = find_gpt(stages[0]).config
    check_same_model(config, checkpoint, options.finetune, args.skip_train)
    checkpoint = with_adapter_of(config, checkpoint, args.seed)
    checkpoint.verify_weights(mesh.world)
    get_globals().checkpoint = get_globals().checkpoint or checkpoint  # a folder that it came from is the run's own
    _say(checkpoint.notes)
    if trainer and optimizer is not None and not takes_weights:
        return _resume(trainer, checkpoint, options, opt_param_scheduler)
    tensors = trainer.engine.tensors if trainer else ModelTensors(stages, mesh)
    kept = tensors.check_fit(checkpoint, may_lack=takes_weights)
    if kept:
        print_rank_0(f"> {kept_note(checkpoint, kept)}")
    if grown := new_words_note(checkpoint.config, config):
        print_rank_0(f"> {grown}")
    read = with_new_words(checkpoint.read, checkpoint.config)
    if trainer:
        trainer.saver.wait()
        trainer.engine.load({MASTER: read}, kept)
        trainer.saver.base = FrozenBase(checkpoint, config)
    else:
        load_values(tensors.all(), read, kept)
    script = checkpoint.manifest.get("script") if isinstance(checkpoint, NativeCheckpoint) else None
    if takes_weights or not (isinstance(checkpoint, NativeCheckpoint) or checkpoint.training):
        return 0

    state = script or checkpoint.training or {}
    vars(args).update({attribute: state.get(name, 0) for attribute, name in _COUNTS.items()})
    if optimizer is not None and not options.no_load_optim:
        _check_optimizer(optimizer, stages)
        _restore(optimizer, tensors, checkpoint)
    if opt_param_scheduler is not None and not options.no_load_lr_state:
        _restore_scheduler(opt_param_scheduler, state, checkpoint.folder)
    if groups := getattr(optimizer, "param_groups", None):
        _say(departures_of_script(checkpoint, config, args.reset_attention_mask, groups, not options.no_load_optim))
    return checkpoint.iteration


def _say(notes: Iterable[str]) -> None:
    for note in notes:
        print_rank_0(f"> {note}")


def _restore_scheduler(scheduler: Any, state: Mapping[str, Any], folder: Path) -> None:
    """A script's loop saves its `scheduler`. `pretrain` and Megatron-DeepSpeed save the `schedule` of the flags."""
    if state.get("scheduler"):
        scheduler.load_state_dict(state["scheduler"])
    elif "schedule" in state and isinstance(scheduler, OptimizerParamScheduler):
        scheduler.load_state_dict(resume.saved_schedule(state, scheduler.state_dict()))
    else:
        raise UsageError(f"{folder} has no state of such a scheduler; add --no-load-lr-state")


def _resume(
    trainer: Trainer, checkpoint: Source, options: CheckpointConfig, scheduler: OptimizerParamScheduler | None
) -> int:
    """As `setup_model_and_optimizer` does at its start."""
    run = replace(trainer.run, checkpoint=options)
    trainer.progress = resume.restore_progress(checkpoint, run, trainer.schedule)
    resume.verify_tensors(checkpoint, run, trainer.mesh.world)
    resume.restore_tensors(checkpoint, run, trainer.engine)
    trainer.saver.base = FrozenBase(checkpoint, run.model)
    trainer.task.observe(trainer)
    if scheduler is not None:
        scheduler.apply()
    _say(departures(checkpoint, run, trainer.schedule))
    _say(resume.data_warnings(checkpoint, run, trainer.schedule, trainer.progress))
    return trainer.progress.iteration


def _hf_files(tokenizer: TokenizerConfig | None) -> hf_files.Files:
    shared = get_globals()
    if shared.trainer and shared.trainer.run.checkpoint.save:
        return shared.trainer.saver.files
    if shared.hf_files is None:
        shared.hf_files = hf_files.for_run(shared.checkpoint, tokenizer)
    return shared.hf_files


def _stages(model: Model) -> nn.ModuleList:
    """With their wrappers, which may have parameters of their own."""
    if isinstance(model, nn.Module) and not isinstance(model, nn.ModuleList):
        return nn.ModuleList([model])
    return nn.ModuleList(model)


def _trainer_of(stages: nn.ModuleList, optimizer: object, scheduler: object) -> Trainer | None:
    if isinstance(optimizer, MegatronOptimizer):
        if unwrap_model(list(stages)) != unwrap_model(optimizer.trainer.stages):
            raise UsageError("the optimizer is another model's; pass the one that was made for this model")
        if scheduler is not None and not isinstance(scheduler, OptimizerParamScheduler):
            raise UsageError("opt_param_scheduler must be get_optimizer_param_scheduler's, or None")
        return optimizer.trainer
    trainer = get_globals().trainer
    if trainer is None or unwrap_model(list(stages)) != unwrap_model(trainer.stages):
        return None
    if optimizer is not None or scheduler is not None:
        raise UsageError("the model of `pretrain` has its own optimizer and schedule; pass None for both")
    return trainer


def _check_optimizer(optimizer: Optimizer, stages: nn.ModuleList) -> None:
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.SGD):
        optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if optimized <= set(stages.parameters()):
            return
    raise UsageError("the optimizer must be torch's Adam, AdamW or SGD over the model's parameters; or pass None")


def _name(optimizer: Optimizer) -> str:
    return "sgd" if isinstance(optimizer, torch.optim.SGD) else "adam"


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    groups = [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]
    own_steps = max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)
    steps = max(Mesh.default().pp_group.gather_ints(own_steps))  # the first stage, which writes them, may be frozen
    return {"name": _name(optimizer), "steps": steps, "groups": groups}


def _slices(tensors: ModelTensors, optimizer: Optimizer | None) -> Iterator[tuple[str, Slice, Tensor]]:
    """This rank's share of a checkpoint. A trainable parameter that has had no update yet has moments of zero."""
    mesh = Mesh.default()
    states = optimizer.state if optimizer else {}
    own_kinds = {kind for state in states.values() for kind, value in state.items() if value is not None} - {"step"}
    kinds = sorted(set().union(*mesh.pp_group.gather_objects(own_kinds)))  # a frozen stage's optimizer has none
    is_writer = mesh.replica_group.rank == 0
    for tensor, layout in tensors.all():
        if not tensors.is_counted(layout):
            continue
        yield from weight_slices(tensor, layout, is_writer)
        if not (is_writer and tensor.requires_grad):
            continue
        for kind in kinds:
            moment = states.get(tensor, {}).get(kind)
            whole = tensor.new_zeros(layout.shape) if moment is None else moment.reshape(layout.shape)
            yield from ((kind, part, values) for part, values in layout.views(whole))


def _restore(optimizer: Optimizer, tensors: ModelTensors, checkpoint: Source) -> None:
    settings = checkpoint.optimizer_state()
    if not settings or settings["name"] != _name(optimizer):
        raise UsageError(f"{checkpoint.folder} has no state of this optimizer; add --no-load-optim to start it afresh")
    stored = checkpoint.moments()
    kinds = sorted(stored)
    checkpoint.verify_state(Mesh.default().world)
    tensors.check_moments(checkpoint, kinds)
    for group, values in zip(optimizer.param_groups, settings.get("groups", ()), strict=False):
        group.update(values)
    if not kinds:
        return
    layouts = {id(parameter): layout for parameter, layout in tensors.parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            layout = layouts.get(id(parameter))
            if layout is None or layout.slices[0].name not in stored[kinds[0]]:
                continue  # it is empty or frozen
            state = {
                kind: layout.assemble(checkpoint.reader(kind), parameter.dtype, parameter.device).view_as(parameter)
                for kind in kinds
            }
            place = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            optimizer.state[parameter] = state | {"step": torch.tensor(float(settings["steps"]), device=place)}
