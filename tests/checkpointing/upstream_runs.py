"""Writes Megatron-DeepSpeed's saves of a run under way, with torch's and DeepSpeed's own optimizers.

The one update has a rate of zero and each weight as its gradient, so a moment shows which weight it belongs to.
"""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from tests.checkpointing import upstream_format
from tests.checkpointing.upstream_format import rank_weights, saved_args

RUN = {
    "consumed_train_samples": 32,
    "consumed_valid_samples": 16,
    "seed": 1234,
    "seq_length": 15,
    "split": "80,10,10",
    "train_iters": 6,
    "global_batch_size": 8,
    "micro_batch_size": 2,
    "data_parallel_size": 1,
}
BETAS = (0.5, 0.75)
_ORDER = ("input_layernorm", "query_key_value", "self_attention.dense", "post_attention", "gate.wg", "experts", "mlp.")


def _place(key):
    """Where upstream's layer registers it."""
    module = next(index for index, word in enumerate(_ORDER) if word in key)
    expert = int(key.split(".")[4]) if "experts" in key else 0
    return module, expert, "4h_to_h" in key, key.endswith("bias")


def registered(config, tp=1, rank=0):
    embedding, layers, norm, head = rank_weights(config, tp, rank, "interleaved")
    return embedding, [{key: layer[key] for key in sorted(layer, key=_place)} for layer in layers], norm, head


def nested(*parts):
    model = upstream_format.nested(*parts)
    return model | {"language_model": dict(sorted(model["language_model"].items()))}  # the embedding comes first


def flattened(tree, prefix=""):
    if isinstance(tree, torch.Tensor):
        return {prefix[:-1]: tree}
    return {name: leaf for key, child in tree.items() for name, leaf in flattened(child, f"{prefix}{key}.").items()}


def cast(tree, dtype):
    return tree.to(dtype) if isinstance(tree, torch.Tensor) else {key: cast(t, dtype) for key, t in tree.items()}


def groups_of(tensors):
    return [{"params": [t for t in tensors if t.dim() == dims]} for dims in (2, 1)]


def header(config, tp=1, pp=1, **args):
    return {"args": saved_args(config, tp, pp, **RUN | args), "iteration": 4, "tokens": 480, "checkpoint_version": 3.0}


def stepped(tensors, name="adam"):
    for tensor in tensors:
        tensor.grad = tensor.clone()
    groups = groups_of(tensors)
    optimizer = torch.optim.SGD(groups, 0, 0.9) if name == "sgd" else torch.optim.AdamW(groups, 0, BETAS)
    optimizer.step()
    return optimizer.state_dict()


def write_plain(root, config, tp=1, pp=1, virtual=1, kind="fp32", change=lambda state: None, **args):
    """`kind` is fp32, fp16 (with apex's count of steps) or distributed. `change` may edit each rank's state."""
    for rank in range(tp):
        embedding, layers, norm, head = registered(config, tp, rank)
        count = len(layers) // (pp * virtual)
        for stage in range(pp):
            folder = root / "iter_0000004" / (f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (pp > 1))
            folder.mkdir(parents=True)
            models = [
                nested(embedding, layers[place * count :][:count], norm, head, place == 0, place == pp * virtual - 1)
                for place in range(stage, pp * virtual, pp)
            ]
            chunks = [[tensor.clone() for tensor in flattened(model).values()] for model in models]
            masters = [tensor for chunk in chunks for tensor in chunk]
            optimizer = stepped(masters, args.get("optimizer"))
            if kind != "fp32":
                models = [cast(model, torch.float16) for model in models]
                for state in optimizer["state"].values():
                    del state["step"]
                for group in optimizer["param_groups"]:
                    group["step"] = 1
                scaler = {"scale": torch.tensor([64.0]), "growth_tracker": 2, "hysteresis_tracker": -1}
                optimizer = {"optimizer": optimizer, "grad_scaler": scaler}
            if kind == "fp16":
                optimizer["fp32_from_fp16_params"] = [group["params"] for group in groups_of(masters)]
            if kind == "distributed":
                del optimizer["optimizer"]["state"]
                torch.save(dict(enumerate(map(_buffers, chunks))), folder / "distrib_optim.pt")
            state = header(config, tp, pp, fp16=kind != "fp32", **args) | {"optimizer": optimizer}
            state |= {f"model{index}" if virtual > 1 else "model": model for index, model in enumerate(models)}
            change(state)
            torch.save(state, folder / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("4")
    return root


def _buffers(tensors):
    flat = torch.cat([*(tensor.flatten() for tensor in reversed(tensors)), torch.zeros(3)])
    return {torch.float32: {"param": flat, "exp_avg": flat / 2, "exp_avg_sq": flat**2 / 4}}


def write_expert_states(folder, config, ranks, separates):
    """For the weights that `write_experts` has left in `folder`, whose dense file it puts in upstream's order."""
    model = nested(*registered(config))
    tensors = flattened(model)
    encoder = model["language_model"]["encoder"]
    model["language_model"]["encoder"] = {key: tensor for key, tensor in encoder.items() if ".experts." not in key}
    state = header(config, moe_expert_parallel_size=ranks) | {"module": model}
    torch.save(state, folder / "mp_rank_00_model_states.pt")
    for rank in range(ranks):
        own = {
            key: tensor.clone()
            for key, tensor in tensors.items()
            if ".experts." not in key or int(key.split(".")[8]) * ranks // max(config.num_experts) == rank
        }
        optimizer = stepped(list(own.values()))
        if separates:
            dense, experts = ([t for key, t in own.items() if (".experts." in key) == wanted] for wanted in (0, 1))
            groups = groups_of(dense) + [group | {"moe": True} for group in groups_of(experts)]
            (adam := torch.optim.AdamW(groups, 0, BETAS)).step()
            optimizer = adam.state_dict()
        torch.save({"optimizer": optimizer}, folder / f"expp_rank_{rank}_mp_rank_00_optim_states.pt")


class _Weights(nn.Module):
    def __init__(self, tensors, frozen):
        super().__init__()
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            owner = self
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = getattr(owner, step)
            owner.register_parameter(leaf, nn.Parameter(tensor.clone(), not (frozen and frozen in name)))

    def forward(self):
        return sum(each.float().square().sum() for each in self.parameters()) / 2


def write_by_engine(root, config, options, frozen=None):
    """Every rank calls this. It gives the optimizer's count of steps, since some wrappers begin with an empty one."""
    import deepspeed

    from megatron.training import zero

    zero.connect()
    zero.forget_mpu()
    model = _Weights(flattened(nested(*registered(config))), frozen)
    trained = [each for each in model.parameters() if each.requires_grad]
    is_partitioned = options.get("zero_optimization", {}).get("stage") == 3
    optimizer = torch.optim.AdamW([{"params": trained}] if is_partitioned else groups_of(trained), 0, BETAS)
    options = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, **options}
    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=options)
    if is_partitioned:  # the root reads all of them
        for parameter in model.parameters():
            deepspeed.zero.register_external_parameter(model, parameter)
    # Without ZeRO, the engine divides the gradients by the loss scale but does not multiply the loss by it.
    scale = engine.optimizer.loss_scale if "fp16" in options and "zero_optimization" not in options else 1
    dtypes = list({torch.float32, trained[0].dtype})
    with mock.patch.object(deepspeed.get_accelerator(), "supported_dtypes", return_value=dtypes):
        engine.backward(engine() * scale)
    engine.step()
    engine.save_checkpoint(root, "global_step4", header(config))
    (steps,) = {int(state["step"]) for state in optimizer.state.values() if state}
    engine.destroy()
    dist.barrier()
    return steps
