"""`init_hybrid_engine`: DeepSpeed trains a transformers model, and its `generate` runs on our layers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from os import PathLike
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.config import HybridEngineConfig
from deepspeed.runtime.precision_config import get_bfloat16_config
from deepspeed.runtime.zero.config import get_zero_config
from torch import nn
from transformers import PreTrainedModel

from megatron.config.deepspeed_json import load_document
from megatron.errors import UsageError
from megatron.inference import adapters
from megatron.inference.generator import Generator, GeneratorBase
from megatron.inference.shared_batch import SharedBatchGenerator
from megatron.inference.weights import LiveWeights, transformers_models
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group
from megatron.parallel.heads import tensor_parallel_heads
from megatron.training import zero

_DEFAULTS = {"enabled": True, "inference_tp_size": 1, "tp_gather_partition_size": 8}
# They size or keep buffers. The cache grows as it is needed and goes as training resumes; shards go at each step.
NO_OPS = ("max_out_tokens", "release_inference_cache", "pin_parameters", "enable_cuda_graph", "enable_graph_capture")


def init_hybrid_engine(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    *others: Any,
    config: Mapping[str, Any] | str | PathLike[str] | None = None,
    **keywords: Any,
) -> tuple[Any, Any, Any, Any]:
    """The engine, the optimizer, the data loader and the scheduler. Other arguments go to `deepspeed.initialize`."""
    source = config or keywords.pop("config_params", None) or getattr(args, "deepspeed_config", None)
    if model is None or source is None:
        raise UsageError("init_hybrid_engine needs model= and config=")
    if keywords.get("mpu") is not None:
        raise UsageError("init_hybrid_engine takes no mpu; it trains with ZeRO alone, and inference_tp_size sets TP")
    options = copy.deepcopy(load_document(source))
    block = _hybrid_block(options.pop("hybrid_engine", {}))
    launch.init_distributed()
    generation = None
    if block["enabled"]:
        generation = Generation(model, block["inference_tp_size"], block["tp_gather_partition_size"])

    zero.connect()
    zero.forget_mpu()
    args = copy.copy(args)
    if hasattr(args, "deepspeed_config"):
        args.deepspeed_config = None  # DeepSpeed refuses two configs
    if hasattr(args, "local_rank"):
        args.local_rank = -1  # DeepSpeed compares it with LOCAL_RANK, which is about to name the GPU instead
    options = _portable(options, trains=optimizer is not None or bool(options.get("optimizer")))
    with zero.on_current_device():
        results = deepspeed.initialize(args, model, optimizer, *others, config=options, **keywords)
    if generation:
        generation.attach(results[0])
    return results


def _hybrid_block(given: Mapping[str, Any]) -> dict[str, Any]:
    """As DeepSpeed reads it: "auto" is the default, and a number or a switch may be in quotes."""
    if not isinstance(given, Mapping):
        raise UsageError(f'hybrid_engine must be a section, such as {{"enabled": true}}, not {given!r}')
    if unknown := sorted(set(given) - {*_DEFAULTS, *NO_OPS}):
        raise UsageError(f"hybrid_engine has no setting {unknown[0]}; it has {', '.join([*_DEFAULTS, *NO_OPS])}")
    block = dict(_DEFAULTS)
    for name, value in given.items():
        if name in _DEFAULTS and value != "auto":
            try:
                block[name] = getattr(HybridEngineConfig(**{name: value}), name)
            except ValueError as error:
                expected = "true or false" if name == "enabled" else "a positive whole number"
                raise UsageError(f"hybrid_engine's {name} must be {expected}, not {value!r}") from error
    if not block["enabled"]:
        return block
    for name in ("inference_tp_size", "tp_gather_partition_size"):
        if block[name] < 1:
            raise UsageError(f"hybrid_engine's {name} must be a positive whole number, not {block[name]!r}")
    if launch.world_size() % block["inference_tp_size"]:
        raise UsageError(
            f"hybrid_engine's inference_tp_size {block['inference_tp_size']} does not divide the "
            f"{launch.world_size()} ranks that are running"
        )
    return block


def _portable(options: dict[str, Any], trains: bool = True) -> dict[str, Any]:
    """The same training without a compiler, and without the extra Adam step that stage 0 takes in bf16."""
    options = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True} | options
    if str(options.get("optimizer", {}).get("type")).lower() in ("adam", "adamw"):
        options["optimizer"] = options["optimizer"] | {"params": _torch_adam(options["optimizer"].get("params") or {})}
    options["zero_optimization"] = options.get("zero_optimization") or {}
    # Stage 1 needs an optimizer.
    if trains and get_bfloat16_config(options).enabled and get_zero_config(options).stage == 0:
        options["zero_optimization"] = options["zero_optimization"] | {"stage": 1}
    return options


def _torch_adam(params: dict[str, Any]) -> dict[str, Any]:
    """Parameters for torch's Adam that give the updates of DeepSpeed's, unless the config needs one of the two."""
    if "torch_adam" in params or not params.get("bias_correction", True):
        return params
    shared = {name: value for name, value in params.items() if name not in ("bias_correction", "set_grad_none")}
    # torch's AdamW decays by 0.01 unless told otherwise, and DeepSpeed's does not decay.
    return {"weight_decay": 0.0} | shared | {"torch_adam": True}


class Generation:
    """The `generate` of a model that is being trained. It holds this rank's shard of the weights between steps."""

    def __init__(self, module: nn.Module, tp: int, layers_at_once: int) -> None:
        models = [model for model in transformers_models(module) if model.can_generate()]
        if len(models) != 1:
            raise UsageError(f"{type(module).__name__} holds {len(models)} transformers models that generate, not one")
        for name, adapter in getattr(module, "peft_config", {}).items():
            if adapter.is_prompt_learning:
                raise UsageError(
                    f"the adapter {name} is {adapter.peft_type}; of peft's methods, only LoRA is supported"
                )
        self.module, self.model, self.layers_at_once = module, models[0], layers_at_once
        tensor_parallel_heads(LiveWeights(self.model).config, tp, 1)  # what cannot run is refused now
        self.mesh = Mesh(tp) if tp > 1 else Mesh.single()
        self.shard: GeneratorBase | None = None
        self._shard_version: object = None  # identifies the weights that the shard was gathered from

    def attach(self, engine: deepspeed.DeepSpeedEngine) -> None:
        self.engine = engine
        # Under ZeRO-3 every rank has a part of each weight, so all must agree on when to gather.
        self._holders = Group.of(dist.group.WORLD) if engine.zero_optimization_stage() == 3 else Group()
        engine.generate, engine.generation = self, self
        engine.step = self._stepping(engine.step)
        engine.load_checkpoint = self._loading(engine.load_checkpoint)
        self.model.generate = _GenerateMethod(self, self.model)
        if hasattr(self.module, "peft_config"):
            wrapper: PreTrainedModel = self.module  # peft's wrapper has a `generate` of its own
            wrapper.generate = _GenerateMethod(self, wrapper)
        # On the base model, since peft calls the `forward` of the model around it, which runs no hook.
        self.model.base_model.register_forward_pre_hook(_BeforeTraining(self))

    def _stepping(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(step)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.engine.is_gradient_accumulation_boundary():
                self.release()  # before the optimizer needs the memory
            return step(*args, **kwargs)

        return wrapper

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(load)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.release()
            return load(*args, **kwargs)

        return wrapper

    def release(self) -> None:
        """Frees the shard. The next `generate` gathers it again."""
        self.shard = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shard = self._current_shard()
        # A config that was assigned to peft's wrapper comes before the model's, as in peft's own `generate`.
        shard.generation_config = getattr(self.module, "generation_config", self.model.generation_config)
        return shard.generate(*args, **kwargs)

    def _current_shard(self) -> GeneratorBase:
        versions = [parameter._version for parameter in self.model.parameters()]
        version = self.engine.global_steps, versions, adapters.switches(self.model)
        is_stale = self.shard is None or version != self._shard_version
        if any(self._holders.gather_ints(int(is_stale))):
            self.release()
            weights = LiveWeights(self.model)
            with torch.inference_mode(False):
                gpt = weights.build(self.mesh, weights.dtype, launch.local_device(), _gathered, self.layers_at_once)
            self.shard = SharedBatchGenerator(gpt) if self.mesh.tp > 1 else Generator(gpt)
            self._shard_version = version
        assert self.shard is not None
        return self.shard


def _gathered(modules: Sequence[nn.Module]) -> AbstractContextManager[object]:
    return zero.gathered([parameter for module in modules for parameter in module.parameters()])


class _GenerateMethod:
    """A copy of the model, such as RLHF's frozen reference, gets its class's `generate` back."""

    def __init__(self, generation: Generation, owner: PreTrainedModel) -> None:
        self.generation, self.owner = generation, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.generation(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.owner).generate, self.owner)


class _BeforeTraining:
    """Frees the decoding step's cache and graphs before activations need the memory. A copy of it does nothing."""

    def __init__(self, generation: Generation | None) -> None:
        self.generation = generation

    def __call__(self, *_: Any) -> None:
        if self.generation is not None and self.generation.shard is not None and torch.is_grad_enabled():
            self.generation.shard.body.kept_steps.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeTraining, (None,)
