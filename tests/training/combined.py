"""Trains one combination of the features in tests/features.py, and holds it to the plain float64 loop."""

import torch

from megatron.config.arguments import parse_run
from tests.finetuning.chats import finetune
from tests.finetuning.combined import ChatRun
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training import near_ties, plain_loop
from tests.training.runs import Result, assert_same_tensors, pretrain, words

TOLERANCES = {"fp32": 1e-5, "bf16": 2 * torch.finfo(torch.bfloat16).eps, "fp16": 2 * torch.finfo(torch.float16).eps}


def check_run(row, corpus, folder, schedule="", tuning=""):
    """Three steps: their losses and gradient norms, the evaluations, and the weights and optimizer state saved.

    The plain loop follows the flags in `schedule` too, but not those in `tuning`.
    """
    # One micro-batch more than stages, so that gradients accumulate and a pipeline fills.
    samples = 2 * (row.choice("pipeline").ranks + 1) * row.choice("data parallel").ranks
    common = f"--global-batch-size {samples} {schedule} --save {folder}/run --load {folder}/run"
    objective = row.choice("objective").name
    clip = 0.1 if objective == "dpo" else 0.5  # DPO's gradient shrinks as its pairs are learned
    common += f" --clip-grad {clip}"
    chat_run = None if objective == "next token" else ChatRun(objective, samples, folder)

    meets_near_ties = "dense" not in row.names and not row.choice("precision").is_exact
    steps, router_calls = [], []

    def train(ranks, *flags):
        if meets_near_ties:
            on_ranks(ranks, near_ties.start_recording, len(steps))
        argv = chat_run and chat_run.argv(words(corpus, *flags))
        result = finetune(ranks, *argv) if chat_run else pretrain(ranks, corpus, *flags)
        if meets_near_ties:
            router_calls.extend(call for calls in on_ranks(ranks, near_ties.stop_recording) for call in calls)
        return result

    plainly, argv = chat_run.train if chat_run else plain_loop.train, words(corpus, row.flags_without_layout(), common)
    (expected,) = on_ranks(1, plainly, argv)
    assert (expected.grad_norms > clip).all(), "clipping must be active"

    if other_layout := row.choice("resuming").first_step:
        steps = train(2, row.flags_without_layout(), other_layout, common, "--exit-interval 1").steps
    rest = train(row.ranks, row.flags(), common, tuning)
    result = Result(steps + rest.steps, rest.output)

    tolerance = TOLERANCES[row.choice("precision").name]
    if meets_near_ties:
        topk = parse_run(argv).model.topk
        (expected,) = on_ranks(1, near_ties.following, router_calls, topk, tolerance, plainly, argv)
    assert_matches(result.column("loss"), expected.losses, tolerance, "the loss")
    assert_matches(result.balance_losses, expected.balance_losses, tolerance, "the balance loss")
    assert_matches(result.column("grad_norm"), expected.grad_norms, tolerance, "the gradient norm")
    assert_matches(result.validation, expected.validation, tolerance, "the validation loss")
    if row.choice("precision").is_exact:
        assert_same_tensors(folder / "run", expected.tensors)
