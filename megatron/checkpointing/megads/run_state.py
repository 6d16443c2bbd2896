"""Where a run of Megatron-DeepSpeed stands, in the terms of the native manifest's `training`."""

from collections.abc import Mapping
from typing import Any

from megatron.checkpointing.megads.files import Save
from megatron.checkpointing.megads.optimizer_files import OptimizerFiles

# The names from before July 2023.
_RENAMED = {
    "warmup_steps": "lr_warmup_steps",
    "warmup_tokens": "lr_warmup_tokens",
    "decay_steps": "lr_decay_steps",
    "decay_style": "lr_decay_style",
}


def training(save: Save, padding_rows: int) -> dict[str, Any] | None:
    """None for a release or a converter's output."""
    args = vars(save.args)
    samples = args.get("consumed_train_samples")
    if not (samples and save.iteration) or save.folder.name == "release":
        return None
    tokens = int(save.state.get("tokens") or args.get("consumed_train_tokens") or samples * args["seq_length"])
    is_cyclic = args.get("dataloader_type") == "cyclic"
    return {
        "consumed_samples": samples,
        "consumed_tokens": tokens,
        "consumed_valid_samples": args.get("consumed_valid_samples", 0),
        "sample_order": _sample_order(args, is_cyclic),
        "shuffled_for": [args["micro_batch_size"], args["data_parallel_size"]] if is_cyclic else None,
        "curriculum_length": args.get("curriculum_seqlen") if args.get("curriculum_learning_legacy") else None,
        "schedule": _schedule(save, samples, tokens),
        "upstream": {"padding_rows": padding_rows, **_faults(save)},
    }


def _faults(save: Save) -> dict[str, bool]:
    """What the run did otherwise than its flags say, and no tensor shows."""
    args = vars(save.args)
    has_zero = any(save.folder.glob("*zero_pp_rank_*"))  # args.zero_stage is 1 by default, whatever the JSON says
    is_pipeline = save.kind == "DeepSpeed pipeline"
    # The fault came with the merge of July 2023 that brought this flag.
    may_skip_scaling = "untie_embeddings_and_output_weights" in args and args.get("fp16") and not has_zero
    drops_masks = is_pipeline or args.get("use_flash_attn") or args.get("ds_sequence_parallel_fpdt")
    return {
        "skips_weight_decay": _skips_weight_decay(save),
        "may_skip_loss_scaling": bool(may_skip_scaling),
        "drops_document_masks": bool(args.get("reset_attention_mask") and drops_masks),
        "miscounts_norm": is_pipeline and save.pp > 1 and not has_zero,
    }


def _sample_order(args: Mapping[str, Any], is_cyclic: bool) -> dict[str, Any]:
    return {
        "--seed": args["seed"],
        "--data-path": " ".join(args.get("data_path") or args.get("train_data_path") or ()),
        "--split": args.get("split"),
        "--seq-length": args["seq_length"],
        "--dataloader-type": args.get("dataloader_type") or "single",
        "--no-data-sharding": is_cyclic and not args.get("data_sharding", True),
        "--train-samples": args.get("train_samples") or args["train_iters"] * args["global_batch_size"],
    }


def _schedule(save: Save, samples: int, tokens: int) -> dict[str, Any]:
    """`curves` has only what the files record. Without a scheduler's state, no update is taken to have been skipped."""
    args = vars(save.args)
    stored = save.state.get("opt_param_scheduler") or save.state.get("lr_scheduler") or {}
    saved = {_RENAMED.get(name, name): value for name, value in stored.items()}
    batch, length = args["global_batch_size"], args["seq_length"]
    # The scheduler is told the tokens from before each batch.
    lagging = int(saved.get("num_tokens", max(0, tokens - batch * length)))
    warmup = saved.get("lr_warmup_steps", args.get("lr_warmup_samples") or args.get("lr_warmup_iters", 0) * batch)
    # At the end of a warm-up in samples, it notes the tokens as if the warm-up had been given in those.
    warmup_end = saved.get("lr_warmup_tokens")
    if warmup_end is None:
        warmup_end = min(lagging, max(0, warmup // batch - 1) * batch * length)
    state = {
        "samples": saved.get("num_steps", samples),
        "tokens": lagging,
        "first_token": 0,
        "warmup_end_tokens": int(warmup_end),
        "curves": _curves(saved, args) if "num_steps" in saved else {},
    }
    if "last_batch_iteration" in saved:  # the JSON's scheduler, which counts from -1
        state["updates"] = saved["last_batch_iteration"] + 1
    return state


def _curves(saved: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    decays = saved["lr_decay_style"] != "constant"
    decay_tokens = saved.get("lr_decay_tokens", args.get("lr_decay_tokens"))
    curves = {
        "lr": saved["max_lr"],
        "min_lr": saved["min_lr"],
        "lr_decay_style": saved["lr_decay_style"],
        "lr_warmup_samples": saved["lr_warmup_steps"],
        "lr_warmup_tokens": args.get("lr_warmup_tokens"),
        "lr_decay_samples": saved["lr_decay_steps"] if decays and not decay_tokens else None,
        "lr_decay_tokens": decay_tokens if decays else None,
        "deepspeed_scheduler": None,  # whatever the JSON says, it is Megatron's that ran
    }
    if "start_wd" in saved:
        curves |= {
            "start_weight_decay": saved["start_wd"],
            "end_weight_decay": saved["end_wd"],
            "weight_decay_incr_style": saved["wd_incr_style"],
            "weight_decay_incr_samples": None if saved["wd_incr_style"] == "constant" else saved["wd_incr_steps"],
        }
    return curves


def _skips_weight_decay(save: Save) -> bool:
    """A matrix that ZeRO-3 has partitioned looks like a vector, and so joins the group that is not decayed."""
    groups = save.state.get("param_shapes") or []
    return any(len({len(shape) for shape in group.values()}) > 1 for group in groups if isinstance(group, Mapping))


def optimizer(files: OptimizerFiles) -> dict[str, Any]:
    """`settings` are by flag. Megatron-DeepSpeed resumes with the saved ones, whatever its flags say."""
    group = files.groups[0] if files.groups else {}
    return {
        "name": files.name,
        "steps": files.steps,
        "loss_scaler": _loss_scaler(files.outer),
        "settings": group_settings(group),
        "couples_weight_decay": group.get("decoupled_weight_decay") is False,
    }


def group_settings(group: Mapping[str, Any]) -> dict[str, float]:
    """What one of a torch optimizer's `param_groups` says, by flag."""
    if "betas" in group:
        return {"adam_beta1": group["betas"][0], "adam_beta2": group["betas"][1], "adam_eps": group["eps"]}
    if "momentum" in group:
        return {"sgd_momentum": group["momentum"]}
    return {}


def _loss_scaler(state: Mapping[str, Any]) -> dict[str, float] | None:
    """None unless the scale is dynamic."""
    if scaler := state.get("grad_scaler"):
        # Megatron's grows the scale one update sooner than DeepSpeed's, and lets its hysteresis fall below one.
        return {
            "scale": float(scaler["scale"]),
            "updates": scaler["growth_tracker"] + 1,
            "last_overflow": -1,
            "hysteresis": max(1, scaler["hysteresis_tracker"]),
        }
    if not state.get("dynamic_loss_scale"):
        return None
    scaler = vars(state["loss_scaler"]) if "loss_scaler" in state else state
    return {
        "scale": float(scaler["cur_scale"]),
        "updates": scaler["cur_iter"],
        "last_overflow": scaler["last_overflow_iter"],
        "hysteresis": scaler.get("cur_hysteresis", 1),
    }
