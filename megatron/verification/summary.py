"""What `verify` prints."""

from collections.abc import Sequence

import torch

from megatron.config.finetune import FinetuneRun
from megatron.config.run import RunConfig
from megatron.verification.compare import STEP_QUANTITIES, TENSOR_QUANTITIES, Difference
from megatron.verification.floor import Limits
from megatron.verification.trial import describe_devices


def describe_run(run: RunConfig) -> str:
    model, parallel, schedule = run.model, run.parallel, run.schedule
    chunks = f", FPDT in chunks of {model.chunk_size}" if model.chunk_size else ""
    context = f"CP {parallel.context_parallel_size} x " if parallel.context_parallel_size > 1 else ""
    expert_ranks, experts, turned_off = "", "", "dropout"
    if model.has_experts:
        counts = " or ".join(map(str, sorted({model.experts_in(layer) for layer in model.expert_layers})))
        expert_ranks = f"EP {parallel.moe_expert_parallel_size}, "
        experts = f"top {model.topk} of {counts} experts in {len(model.expert_layers)} of the layers, "
        turned_off = "dropout, token dropping or a sampled second expert"
    batch = f"{schedule.global_batch_size} x {run.data.seq_length} random tokens"
    if curriculum := schedule.deepspeed_curriculum:
        batch += f", which the curriculum cuts to {', '.join(map(str, curriculum.lengths()))}"
    if isinstance(run, FinetuneRun):
        batch = (
            f"{schedule.global_batch_size} random samples of up to {run.data.seq_length} tokens, "
            f"with --objective {run.finetuning.objective}"
        )
    return (
        f"layout: TP {parallel.tensor_model_parallel_size} x Ulysses {parallel.ds_sequence_parallel_size} x "
        f"{context}PP {parallel.pipeline_model_parallel_size} x DP {parallel.data_parallel_size}, "
        f"{expert_ranks}ZeRO {run.optimizer.zero_stage}{chunks}, on {describe_devices(parallel.world_size)}\n"
        f"model: {model.num_layers} layers, hidden size {model.hidden_size}, {model.num_attention_heads} query and "
        f"{model.num_key_value_heads} K/V heads of {model.kv_channels}, MLP {model.ffn_hidden_size}, "
        f"{experts}{model.vocab_size} words, from {run.checkpoint.load or 'random weights'}\n"
        f"steps: {schedule.train_iters} of Adam at {schedule.lr:g} on {batch}, without {turned_off}"
    )


def print_differences(found: Sequence[Difference], limits: Limits, dtype: torch.dtype) -> None:
    """A row for each loss and one for the norm, each at its worst step, and then a row for each tensor."""

    def cell(difference: Difference) -> str:
        mark = "*" if limits.exceeded_by(difference) else " "
        return f"{difference.value:8.1e}{mark}"

    precision = str(dtype).removeprefix("torch.")
    print(f"\nIn {precision}, the largest relative differences from one process (* is above {limits.description}):")
    weights = {each.place: each for each in found if each.quantity == "weight"}
    gradients = {each.place: each for each in found if each.quantity == "gradient"}
    width = max(len(name) for name in gradients)
    for quantity in STEP_QUANTITIES:
        if steps := [each for each in found if each.quantity == quantity]:
            worst = max(steps, key=lambda each: each.value)
            print(f"{quantity:{width}} {cell(worst)}")
    print(f"{'':{width}}   weight  gradient")
    for name, weight in weights.items():
        print(f"{name:{width}} {cell(weight)} {cell(gradients[name])}")


def print_verdict(too_large: Sequence[Difference], limits: Limits) -> None:
    if not too_large:
        print(f"MATCH: nothing differs by more than {limits.description}")
        return
    first = too_large[0]
    print(f"MISMATCH: the first to depart is the {first.quantity} of {first.place}, by {first.value:.1e}")
    tensors = [each for each in too_large if each.quantity in TENSOR_QUANTITIES]
    if tensors and first.quantity in STEP_QUANTITIES:
        print(f"The first tensor to depart is the {tensors[0].quantity} of {tensors[0].place}")
