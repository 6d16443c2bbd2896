"""Every layout trains as one process does, and one process as a plain float64 loop does."""

from dataclasses import replace

import pytest
import torch

from megatron.config.arguments import parse_run
from megatron.data.loader import build_datasets
from tests import reference
from tests.models import assert_matches
from tests.training.charts import require_tensorboard
from tests.training.runs import (
    ADAM,
    FPDT,
    INTERLEAVED,
    MODELS,
    PARKED,
    SGD,
    assert_same_tensors,
    layout,
    pretrain,
    saved_tensors,
    words,
)

SEQUENCE, OFFLOAD = "--sequence-parallel", "--cpu-optimizer"
FULL, SELECTIVE = "--checkpoint-activations", "--recompute-granularity selective"
# Ranks, TP and Ulysses; the rest are data parallel.
SHAPES = [(2, 1, 1), (2, 2, 1), (2, 1, 2), (4, 2, 1), (4, 1, 2), (4, 2, 2), (4, 4, 1), (4, 1, 4)]
MATRIX = [
    *((1, layout(zero=zero)) for zero in (1, 2, 3)),
    *((ranks, layout(tp, sp, zero)) for ranks, tp, sp in SHAPES for zero in range(4)),
    *((4, f"{layout(2, sp, zero)} {SEQUENCE}") for sp, zero in ((1, 0), (2, 1), (1, 2), (2, 3))),
    *((4, f"{layout(tp, sp, zero)} {OFFLOAD}") for tp, sp, zero in ((2, 1, 1), (1, 2, 2), (2, 2, 2), (2, 2, 3))),
    (4, f"{layout(4, 1, 3)} {SEQUENCE} {FULL} {OFFLOAD}"),
    (4, f"{layout(2, 2, 2)} {SEQUENCE} {FULL}"),
    (4, f"{layout(1, 2, 3)} {FULL}"),
    (4, f"{layout(2, 1, 3)} {SELECTIVE}"),
    (2, f"{layout(2, 1, 3)} {FULL} --checkpoint-in-cpu"),
    (2, f"{layout(1, 2, 2)} {FULL} --checkpoint-in-cpu"),
    *((1, f"{layout()} {path}") for path in (FPDT, PARKED)),
    *((2, f"{layout(1, 2, zero)} {path}") for zero in range(4) for path in (FPDT, f"{PARKED} {FULL}")),
    (4, f"{layout(1, 2, 1)} {FPDT} {FULL} --checkpoint-in-cpu"),
    (4, f"{layout(2, 1, 2)} {PARKED} {SEQUENCE} {OFFLOAD}"),
    (4, f"{layout(2, 2, 3)} {PARKED} {SEQUENCE}"),
    (2, f"{layout(1, 1, 3)} {PARKED} {FULL} --recompute-num-layers 2"),
]


def short(value):
    for long, brief in (("--tensor-model-parallel-size ", "tp"), ("--ds-sequence-parallel-size ", "sp")):
        value = str(value).replace(long, brief).replace("--zero-stage ", "zero")
    value = value.replace("--pipeline-model-parallel-size ", "pp").replace(INTERLEAVED, "interleaved")
    return value.replace(PARKED, "fpdt offloading").replace(FPDT, "fpdt")


def thinned(cases):
    """Three in five of those on many ranks are left to `make test-all`. Stages and models repeat with other periods."""
    return [
        pytest.param(*case, marks=[pytest.mark.slow] * (case[1] >= 4 and i % 5 not in (0, 3)))
        for i, case in enumerate(cases)
    ]


def assert_same_run(result, expected, tolerance=1e-5):
    assert len(result.steps) == 3
    for name in ("loss", "grad_norm"):
        assert_matches(result.column(name), expected.column(name), tolerance, name)
    assert len(result.validation) == 3
    assert_matches(result.validation, expected.validation, tolerance)


# The models take turns, in such a way that every shape and every stage meets both.
@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    thinned((list(MODELS)[(i + i // 4) % 2], *case) for i, case in enumerate(MATRIX)),
    ids=short,
)
def test_loss_gradient_norm_and_updated_weights_equal_one_process(model, ranks, flags, corpus, one_process, tmp_path):
    expected, folder = one_process(MODELS[model], SGD)
    assert (expected.column("grad_norm") > 0.5).all(), "clipping must be active"
    assert_same_run(pretrain(ranks, corpus, MODELS[model], SGD, flags, f"--save {tmp_path}"), expected)
    assert_same_tensors(tmp_path, folder)


@pytest.mark.parametrize("zero", range(4))
def test_adam_with_a_growing_batch_and_its_logged_norms_equal_one_process(zero, corpus, one_process, tmp_path):
    require_tensorboard()
    flags = MODELS["gpt"], ADAM, "--train-samples 20 --rampup-batch-size 4 4 4 --log-params-norm"
    flags += (f"--tensorboard-dir {tmp_path.parent}/board --log-optimizer-states-to-tensorboard",)
    expected, folder = one_process(*flags)
    result = pretrain(4, corpus, *flags, layout(2, 1, zero), f"--save {tmp_path}")
    assert result.column("batch_size").tolist() == [4, 8, 8]
    assert_same_run(result, expected)
    assert_same_tensors(tmp_path, folder)
    tensors, last = saved_tensors(tmp_path), result.steps[-1]
    weights, variances = (
        torch.cat([t.flatten() for k, t in tensors.items() if k[0] == kind]) for kind in ("weights", "exp_avg_sq")
    )
    assert last.params_norm == pytest.approx(weights.double().norm().item(), rel=1e-5)
    assert last.optimizer_stats["variance_sqrt_l1"] == pytest.approx(variances.double().sqrt().sum().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("precision", "ranks", "flags"),
    [
        ("bf16", 2, layout(2, 1, 0)),
        ("bf16", 4, f"{layout(1, 2, 1)} --accumulate-allreduce-grads-in-fp32"),
        ("bf16", 4, f"{layout(2, 2, 3)} {OFFLOAD}"),
        ("bf16", 2, f"{layout(1, 2, 3)} {PARKED}"),
        ("fp16", 2, f"{layout(1, 2, 1)} {FPDT} {FULL}"),
        ("fp16", 2, layout(2, 1, 0)),
        ("fp16", 4, f"{layout(1, 2, 2)} {OFFLOAD}"),
        ("fp16", 4, f"{layout(2, 2, 3)} {SEQUENCE}"),
    ],
    ids=short,
)
def test_half_precision_follows_fp32_to_within_its_rounding(precision, ranks, flags, corpus, one_process):
    expected, _ = one_process(MODELS["gpt"], SGD)
    result = pretrain(ranks, corpus, MODELS["gpt"], SGD, flags, f"--{precision} --initial-loss-scale 1024")
    assert_same_run(result, expected, 2 * torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps)


@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=["sgd", "adam"])
@pytest.mark.parametrize("model", MODELS)
def test_one_process_equals_a_plain_training_loop(model, optimizer, corpus, one_process):
    flags = MODELS[model], optimizer, "--lr-warmup-iters 1"
    # Under warm-up the first update has a rate of zero, so what it saves is the initial weights.
    _, start = one_process(*flags, "--exit-interval 1")
    result, end = one_process(*flags)
    run = parse_run(words(corpus, *flags))
    config, data = replace(run.model, vocab_size=101), build_datasets(run.data, (24, 0, 0), 1234)[0]
    weights = reference.leaves({name: t for (kind, name), t in saved_tensors(start).items() if kind == "weights"})
    groups = [
        {"params": [w for w in weights.values() if w.dim() == dim], "weight_decay": 0.1 * (dim - 1)} for dim in (1, 2)
    ]
    plain = torch.optim.SGD(groups, momentum=0.9) if optimizer == SGD else torch.optim.AdamW(groups, eps=1e-3)

    for step, factor in zip(result.steps, (0, 1, 0.5), strict=True):
        text = torch.stack([torch.tensor(data[8 * (step.iteration - 1) + row]["text"]) for row in range(8)])
        ids, segments, counted = text[:, :-1], None, torch.ones(8, 15)
        if model == "llama":
            is_end = (ids == 100).long()
            segments, counted = 1 + is_end.cumsum(1) - is_end, 1 - is_end
        losses = reference.token_losses(reference.gpt(config, weights, ids, segments)[0], text[:, 1:]) * counted
        loss = (losses.view(4, -1).sum(1) / counted.view(4, -1).sum(1)).mean()
        plain.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), run.optimizer.clip_grad)
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for group in plain.param_groups:
            group["lr"] = factor * run.schedule.lr
        plain.step()
    assert_same_tensors(end, {("weights", name): weight for name, weight in weights.items()})
