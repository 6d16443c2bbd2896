"""Trains one combination of the features in tests/features.py, and holds it to the plain float64 loop."""

import torch

from tests.finetuning.chats import finetune
from tests.finetuning.combined import ChatRun
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training import plain_loop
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

    def train(ranks, *flags):
        if chat_run is None:
            return pretrain(ranks, corpus, *flags)
        return finetune(ranks, *chat_run.argv(words(corpus, *flags)))

    plainly = chat_run.train if chat_run else plain_loop.train
    (expected,) = on_ranks(1, plainly, words(corpus, row.flags_without_layout(), common))
    assert (expected.grad_norms > clip).all(), "clipping must be active"

    steps = []
    if other_layout := row.choice("resuming").first_step:
        steps = train(2, row.flags_without_layout(), other_layout, common, "--exit-interval 1").steps
    rest = train(row.ranks, row.flags(), common, tuning)
    result = Result(steps + rest.steps, rest.output)

    tolerance = TOLERANCES[row.choice("precision").name]
    assert_matches(result.column("loss"), expected.losses, tolerance, "the loss")
    assert_matches(result.column("grad_norm"), expected.grad_norms, tolerance, "the gradient norm")
    assert_matches(result.validation, expected.validation, tolerance, "the validation loss")
    if row.choice("precision").is_exact:
        assert_same_tensors(folder / "run", expected.tensors)
