"""Says where a run that continues one of Megatron-DeepSpeed's will differ from what that would have done."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from megatron.checkpointing.megads.run_state import group_settings
from megatron.checkpointing.source import Source
from megatron.config import ModelConfig
from megatron.config.flags import FLAGS
from megatron.config.run import RunConfig
from megatron.training.schedule import Schedule

_WITHOUT_DECAY = "--weight-decay 0 --override-opt_param-scheduler"
_DECOUPLED = "weight decay is decoupled, as in AdamW; that run's torch.optim.Adam added it to the gradient"
_UNSCALED_LOSS = (
    "gradients have their true size. In fp16 without ZeRO, its own optimizer and recent DeepSpeed divide them "
    "by a loss scale that was never applied. If that run did, its moments are too small and the first updates "
    "will be larger; --no-load-optim starts the moments afresh"
)


def departures(checkpoint: Source, run: RunConfig, schedule: Schedule) -> list[str]:
    """Empty for any other start."""
    training = checkpoint.training
    if not training or "upstream" not in training or run.checkpoint.finetune or run.loop.skip_train:
        return []
    upstream = training["upstream"]
    found = list(_of_model(checkpoint, upstream, run.model, run.data.reset_attention_mask))
    found += _of_updates(upstream, run, schedule)
    if run.loop.eval_iters and schedule.batch_size(training["consumed_samples"]) < run.schedule.global_batch_size:
        found.append("validation reads full global batches while the batch still grows, so it sees other samples")
    if not training["schedule"]["curves"] and not run.checkpoint.no_load_lr_state:
        found.append("the schedule follows the flags from the saved position, since the checkpoint lacks its curves")
    if not run.checkpoint.no_load_optim:
        found += _of_optimizer(checkpoint.optimizer_state() or {}, run, schedule)
    return _worded(found)


def departures_of_script(
    checkpoint: Source, model: ModelConfig, resets_masks: bool, groups: Sequence[Mapping[str, Any]], takes_moments: bool
) -> list[str]:
    """For a loop on a torch optimizer, whose `param_groups` decide the updates."""
    upstream = (checkpoint.training or {}).get("upstream")
    if upstream is None:
        return []
    found = list(_of_model(checkpoint, upstream, model, resets_masks))
    if upstream["skips_weight_decay"] and any(group.get("weight_decay") for group in groups):
        found.append("the optimizer applies weight decay, which that run left out under ZeRO-3")
    if takes_moments:
        if upstream.get("may_skip_loss_scaling"):
            found.append(_UNSCALED_LOSS)
        found += _of_groups(checkpoint.optimizer_state() or {}, groups)
    return _worded(found)


def _worded(found: Iterable[str]) -> list[str]:
    return [f"unlike in Megatron-DeepSpeed, {each}" for each in found]


def _of_model(checkpoint: Source, upstream: Mapping[str, Any], model: ModelConfig, resets_masks: bool) -> Iterator[str]:
    if checkpoint.rotary_fault:
        yield f"the true rotary is applied, so the loss will jump at first; that run {checkpoint.rotary_fault}"
    if rows := upstream["padding_rows"]:
        yield f"the {rows} rows that padded the vocabulary take no probability, so the loss may be slightly lower"
    if upstream.get("drops_document_masks") and resets_masks:
        yield (
            "documents do not attend to each other; that run ignored --reset-attention-mask, as flash attention and "
            "GPTModelPipe do there. Remove the flag to go on as it did"
        )
    if model.hidden_dropout or model.attention_dropout or model.embedding_dropout:
        yield "dropout draws other masks, so single losses will differ"
    if model.has_experts and (model.moe_token_dropping or model.samples_second_expert):
        yield "the routers draw other random numbers, so other tokens may be dropped or sent elsewhere"


def _of_updates(upstream: Mapping[str, Any], run: RunConfig, schedule: Schedule) -> Iterator[str]:
    if upstream["skips_weight_decay"] and schedule.weight_decay:
        yield f"weight decay is applied, which it left out under ZeRO-3; {_WITHOUT_DECAY} keeps it off"
    if upstream.get("miscounts_norm") and run.optimizer.clip_grad:
        yield "clipping goes by the true norm; a pipeline without ZeRO left some gradients out or counted them twice"
    if upstream.get("may_skip_loss_scaling") and not run.checkpoint.no_load_optim:
        yield _UNSCALED_LOSS


def _of_optimizer(state: Mapping[str, Any], run: RunConfig, schedule: Schedule) -> Iterator[str]:
    if state.get("couples_weight_decay") and schedule.weight_decay:
        yield _DECOUPLED
    for name, saved in state.get("settings", {}).items():
        if (given := getattr(run.optimizer, name)) != saved:
            yield f"{FLAGS[name].spell(given)} holds, and not the saved optimizer's {saved}"


def _of_groups(state: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    decayed = [group for group in groups if group.get("weight_decay")]
    if state.get("couples_weight_decay") and any(group.get("decoupled_weight_decay") for group in decayed):
        yield _DECOUPLED
    for name, saved in state.get("settings", {}).items():
        for own in sorted({group_settings(group)[name] for group in groups} - {saved}):
            yield f"the optimizer's own {name} of {own} holds, and not the saved optimizer's {saved}"
