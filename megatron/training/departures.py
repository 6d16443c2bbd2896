"""Says where a run that continues one of Megatron-DeepSpeed's will differ from what that would have done."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron.checkpointing.source import Source
from megatron.config.flags import FLAGS
from megatron.config.run import RunConfig
from megatron.training.schedule import Schedule

_WITHOUT_DECAY = "--weight-decay 0 --override-opt_param-scheduler"


def departures(checkpoint: Source, run: RunConfig, schedule: Schedule) -> list[str]:
    """Empty for any other start."""
    training = checkpoint.training
    if not training or "upstream" not in training or run.checkpoint.finetune or run.loop.skip_train:
        return []
    found = list(_of_model(checkpoint, training["upstream"], run))
    if training["upstream"]["skips_weight_decay"] and schedule.weight_decay:
        found.append(f"weight decay is applied, which it left out under ZeRO-3; {_WITHOUT_DECAY} keeps it off")
    if not training["schedule"]["curves"] and not run.checkpoint.no_load_lr_state:
        found.append("the schedule follows the flags from the saved position, since the checkpoint lacks its curves")
    if not run.checkpoint.no_load_optim:
        found += _of_optimizer(checkpoint.optimizer_state() or {}, run, schedule)
    return [f"unlike in Megatron-DeepSpeed, {each}" for each in found]


def _of_model(checkpoint: Source, upstream: Mapping[str, Any], run: RunConfig) -> Iterator[str]:
    model = run.model
    if checkpoint.rotary_fault:
        yield f"the true rotary is applied, so the loss will jump at first; that run {checkpoint.rotary_fault}"
    if rows := upstream["padding_rows"]:
        yield f"the {rows} rows that padded the vocabulary take no probability, so the loss may be slightly lower"
    if model.hidden_dropout or model.attention_dropout or model.embedding_dropout:
        yield "dropout draws its masks from --seed and the iteration, so single losses will differ"
    if model.has_experts and (model.moe_token_dropping or model.samples_second_expert):
        yield "the routers draw from --seed and the iteration, so other tokens may be dropped or sent elsewhere"


def _of_optimizer(state: Mapping[str, Any], run: RunConfig, schedule: Schedule) -> Iterator[str]:
    if state.get("couples_weight_decay") and schedule.weight_decay:
        yield "weight decay is decoupled, as in AdamW; that run's torch.optim.Adam added it to the gradient"
    for name, saved in state.get("settings", {}).items():
        if (given := getattr(run.optimizer, name)) != saved:
            yield f"{FLAGS[name].spell(given)} holds, and not the saved optimizer's {saved}"
