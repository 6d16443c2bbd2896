"""--optimizer-backend apex, with a stand-in for NVIDIA's package that has its interface and its way of counting."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megatron.config.run import OptimizerConfig
from megatron.errors import UsageError
from megatron.training import optimizers
from tests.ranks import on_ranks
from tests.training.runs import ADAM, MODELS, _pretrain, assert_same_tensors, pretrain, words

APEX = "--optimizer-backend apex"


class FusedAdam(torch.optim.Optimizer):
    calls = 0

    def __init__(self, params, lr, betas, eps, adam_w_mode):
        assert adam_w_mode
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    def zero_grad(self):
        super().zero_grad(set_to_none=True)

    @torch.no_grad()
    def step(self):
        FusedAdam.calls += 1
        for group in self.param_groups:
            count = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                mean = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - first)
                square = self.state[weight]["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second)
                direction = mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + group["eps"])
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)


@contextmanager
def installed(package=True, extension=True, cuda=True):
    with pytest.MonkeyPatch.context() as patch, mock.patch.object(optimizers, "_has_cuda", return_value=cuda):
        patch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=FusedAdam) if package else None)
        patch.setitem(sys.modules, "amp_C", SimpleNamespace(multi_tensor_adam=object()) if extension else None)
        yield


def pretrain_with_apex(argv):
    FusedAdam.calls = 0
    with installed():
        _pretrain(argv)
    return FusedAdam.calls


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_run_may_change_optimizer_backends_at_every_checkpoint(stage, corpus, tmp_path):
    flags = f"{MODELS['gpt']} {ADAM} --zero-stage {stage} --eval-iters 0 --train-iters 4"
    pretrain(2, corpus, flags, f"--save {tmp_path}/torch")
    flags += f" --save {tmp_path}/mixed --load {tmp_path}/mixed"
    assert all(on_ranks(2, pretrain_with_apex, words(corpus, flags, APEX, "--exit-interval 1")))
    pretrain(2, corpus, flags, "--exit-interval 1")
    assert all(on_ranks(2, pretrain_with_apex, words(corpus, flags, APEX)))
    assert_same_tensors(tmp_path / "mixed", tmp_path / "torch")


@pytest.mark.parametrize(
    ("machine", "settings", "reason"),
    [
        ({"package": False}, {}, "FusedAdam cannot be imported .* PyPI's apex is unrelated"),
        ({"extension": False}, {}, "amp_C cannot be imported"),
        ({"cuda": False}, {}, "needs a CUDA device"),
        ({}, {"optimizer": "sgd"}, "not --optimizer sgd"),
        ({}, {"cpu_optimizer": True, "zero_stage": 1}, "not with --cpu-optimizer"),
    ],
)
def test_what_is_missing_is_named_before_the_model_is_built(machine, settings, reason):
    from megatron.parallel import Mesh
    from megatron.training.engine import Engine
    from tests.models import GPT

    config = OptimizerConfig(optimizer_backend="apex", **settings)
    with installed(**machine), pytest.raises(UsageError, match=f"--optimizer-backend apex cannot run: [^;]*{reason}"):
        Engine(lambda: pytest.fail("the model was built"), GPT, config, Mesh.single())
