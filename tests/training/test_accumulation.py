"""Half-precision gradients are summed in fp32, so a step does not depend on how its batch is cut."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.checkpointing.native import MASTER
from megatron.config.arguments import parse_run
from megatron.model import GPTModel
from megatron.parallel import Mesh
from tests.models import GPT, sample
from tests.ranks import on_ranks
from tests.training.runs import MODELS, SGD, pretrain, saved_tensors, words


def error_of_summing(flags):
    """How far the summed gradient of 32 equal micro-batches is from 32 times that of one. In fp32 that sum is exact."""
    from deepspeed.accelerator import get_accelerator

    from megatron.training.engine import Engine

    run = parse_run(words("unread", MODELS["gpt"], SGD, "--clip-grad 0 --loss-scale 1024", flags))
    torch.manual_seed(0)
    mesh, config = Mesh(), replace(GPT, num_layers=1, fp16=run.model.fp16, bf16=run.model.bf16)
    with mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
        engine = Engine(lambda: GPTModel(config, mesh=mesh), config, replace(run.optimizer, sgd_momentum=0.5), mesh)
    ids, labels, _, loss_mask = sample()
    momenta = []
    for count in (1, 32):
        for _ in range(count):
            engine.backward(engine(ids, labels=labels, loss_mask=loss_mask)[0], 32)
        engine.step(0, 0)
        tensors = engine.state.tensors()
        momenta.append(torch.cat([values.flatten() for kind, _, values in tensors if kind == "momentum_buffer"]))
    engine.close()
    one, many = momenta[0], (momenta[1] - 0.5 * momenta[0]) / 32
    return ((many - one).norm() / one.norm()).item()


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16",
        "--fp16",
        "--bf16 --zero-stage 1 --accumulate-allreduce-grads-in-fp32",
        "--bf16 --zero-stage 2",
        "--bf16 --zero-stage 3",
        "--bf16 --zero-stage 1 --cpu-optimizer",
        pytest.param("--bf16 --zero-stage 2 --cpu-optimizer", marks=pytest.mark.slow),
        pytest.param("--bf16 --zero-stage 3 --cpu-optimizer", marks=pytest.mark.slow),
    ],
)
def test_micro_batches_are_summed_in_fp32_by_default(flags):
    assert on_ranks(1, error_of_summing, flags)[0] < 1e-5


def test_an_explicit_half_precision_sum_holds(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"data_types": {"grad_accum_dtype": "bf16"}}))
    assert on_ranks(1, error_of_summing, f"--bf16 --deepspeed_config {tmp_path}/ds.json")[0] > 1e-3


@pytest.mark.slow
def test_512_micro_batches_of_1_give_the_update_of_8_of_64(corpus, tmp_path):
    def weights(name, *flags):
        step = "--bf16 --global-batch-size 512 --train-iters 1 --eval-iters 0"
        pretrain(1, corpus, MODELS["gpt"], SGD, step, *flags, f"--save {tmp_path}/{name}")
        saved = saved_tensors(tmp_path / name)
        return torch.cat([saved[key].flatten() for key in sorted(saved) if key[0] == MASTER])

    start = weights("start", "--micro-batch-size 64 --lr 0")
    few, many = (weights(str(size), f"--micro-batch-size {size}") - start for size in (64, 1))
    assert (many - few).norm() / few.norm() < torch.finfo(torch.bfloat16).eps
