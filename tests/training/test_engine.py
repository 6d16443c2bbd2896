import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.config.run import OptimizerConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group
from megatron.training.gradient_norm import gradient_norm
from tests.features import Combination
from tests.models import GPT, assert_matches, sample
from tests.parallel.test_fpdt import WATCHED, chunked, loss_of
from tests.ranks import on_ranks
from tests.training.combined import check_run
from tests.training.runs import ADAM, MODELS, refusal


def check_skip(zero_stage, offload, precision, poison):
    from deepspeed.accelerator import get_accelerator

    from megatron.training.engine import Engine

    mesh, model = Mesh(tp=2), replace(GPT, num_layers=1, fp16=precision == "fp16", bf16=precision == "bf16")
    config = OptimizerConfig(zero_stage=zero_stage, cpu_optimizer=offload, initial_loss_scale=64)
    with mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
        engine = Engine(lambda: GPTModel(model, mesh=mesh), model, config, mesh)
    ids, labels, _, loss_mask = (tensor.to(launch.local_device()) for tensor in sample())
    layer = engine.model.encoder.layers[0]
    # On rank 3, the norm's weight is a copy that the gradient norm leaves out.
    for victim in (layer.input_layernorm.weight, layer.mlp.dense_h_to_4h.weight, None):
        before = [values.clone() for _, _, values in engine.state.tensors()]
        hook = victim is not None and mesh.world.rank == 3 and victim.register_hook(lambda grad: grad + poison)
        engine.backward(engine(ids, labels=labels, loss_mask=loss_mask)[0], 1)
        assert engine.step(0.1, 0.1).skipped == (victim is not None)
        after = [values for _, _, values in engine.state.tensors()]
        assert all(new.isfinite().all() for new in after)
        assert all(map(torch.equal, before, after)) == (victim is not None)
        if hook:
            hook.remove()
    assert engine.state.steps == 1
    engine.close()


@pytest.mark.parametrize(
    ("zero_stage", "offload", "precision", "poison"),
    [
        (stage, offload, precision, (math.nan, math.inf)[(stage + offload + index) % 2])
        for stage, offload in [(0, False), (1, False), (1, True), (2, False), (2, True), (3, False), (3, True)]
        for index, precision in enumerate((None, "bf16", "fp16"))
    ],
)
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(zero_stage, offload, precision, poison):
    on_ranks(4, check_skip, zero_stage, offload, precision, poison)


@pytest.mark.parametrize(
    ("stage", "path"),
    [*((stage, "no fpdt") for stage in range(4)), (2, "fpdt"), pytest.param(3, "fpdt", marks=pytest.mark.slow)],
)
def test_the_jsons_tuning_keys_do_not_change_the_result(stage, path, corpus, tmp_path):
    tuning = f"""{{
        "train_batch_size": 4, "gradient_clipping": 0.5, "steps_per_print": 1, "wall_clock_breakdown": true,
        "prescale_gradients": {str(stage < 2).lower()},
        "zero_optimization": {{
            "stage": {stage}, "overlap_comm": true, "contiguous_gradients": {str(stage != 1).lower()},
            "reduce_bucket_size": 500, "allgather_bucket_size": 500, "round_robin_gradients": true,
            "stage3_param_persistence_threshold": 10, "stage3_max_live_parameters": 1000,
            "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 500
        }}
    }}"""
    (tmp_path / "ds.json").write_text(tuning)
    row = Combination("grouped", "tp2", "sp2", "sequence-parallel", "full", path)
    check_run(row, corpus, tmp_path, tuning=f"--deepspeed --deepspeed_config {tmp_path}/ds.json")


@pytest.mark.parametrize("precision", ["", "--fp16 --initial-loss-scale 4"])
def test_a_diverged_run_fails_on_every_rank_and_saves_nothing(precision, corpus, tmp_path):
    flags = f"--lr 1e30 --train-iters 20 --eval-iters 0 --save {tmp_path} {precision}"
    message = refusal(2, corpus, MODELS["gpt"], ADAM, flags)
    assert "diverged" in message
    assert not any(tmp_path.iterdir())


def test_saves_of_diverged_weights_remove_no_earlier_one(corpus, tmp_path):
    flags = f"--lr 1e30 --train-iters 20 --eval-iters 0 --save {tmp_path} --save-interval 1 --keep-checkpoints 1"
    assert "iterations 2 to 11" in refusal(1, corpus, MODELS["gpt"], ADAM, flags)
    assert (tmp_path / "iter_0000001").is_dir()


def most_gathered_layers(config):
    from megatron.training.engine import Engine

    mesh, most = Mesh(sp=2), []
    keys = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    options = {"zero_optimization": {f"stage3_{key}": 0 for key in keys}}
    engine = Engine(
        lambda: GPTModel(config, mesh=mesh), config, OptimizerConfig(zero_stage=3, deepspeed_options=options), mesh
    )
    layers = engine.model.encoder.layers
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: most.append(sum(any(p.numel() for p in other.parameters()) for other in layers))
        )
    ids, labels, _, loss_mask = (tensor.to(launch.local_device()) for tensor in sample())
    for _ in range(2):
        engine.backward(engine(mesh.split(ids, 1), labels=mesh.split(labels, 1), loss_mask=loss_mask)[0], 1)
        engine.step(0.1, 0.1)
    engine.close()
    return max(most)


def check_moments(zero_stage):
    from megatron.training.engine import Engine

    mesh, model = Mesh(), replace(GPT, lora_rank=2)
    engine = Engine(lambda: GPTModel(model, mesh=mesh), model, OptimizerConfig(zero_stage=zero_stage), mesh)
    trained = sum(math.prod(layout.shape) for each, layout in engine.tensors.parameters() if each.requires_grad)
    moments = sum(state["exp_avg"].numel() for state in engine.optimizer.state.values())
    engine.close()
    assert trained <= moments <= trained + 2  # a group with no parameter has a placeholder, which may be padded


@pytest.mark.parametrize("zero_stage", range(4))
def test_frozen_weights_have_no_moments(zero_stage):
    on_ranks(1, check_moments, zero_stage)


def test_zero_3_holds_one_whole_layer_at_a_time_under_fpdt():
    assert on_ranks(2, most_gathered_layers, chunked(replace(GPT, num_layers=4), 5)) == [1, 1]


def train_with_hooks(config, tp, names):
    """The weights after three steps, and how often the hooks on rank 0 have run."""
    from megatron.training.engine import Engine

    mesh, calls = Mesh(tp=tp), []
    options = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}
    optimizer = OptimizerConfig(optimizer="sgd", zero_stage=3, deepspeed_options=options)
    torch.manual_seed(0)
    engine = Engine(lambda: GPTModel(config, mesh=mesh), config, optimizer, mesh)
    if mesh.world.rank == 0:
        for name in names:
            engine.model.get_submodule(name).register_forward_hook(lambda *_: calls.append(None))
    for _ in range(3):
        engine.backward(loss_of(engine, mesh), 1)
        engine.step(0.1, 0.1)
    weights = torch.cat([values.flatten().cpu() for _, _, values in engine.state.tensors()])
    engine.close()
    return weights, len(calls)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_hooks_on_one_rank_do_not_change_fpdt_under_zero_3(tp):
    config = replace(GPT, num_layers=1, sequence_parallel=tp > 1)
    hooked = on_ranks(2 * tp, train_with_hooks, chunked(config, 5), tp, WATCHED)
    plain = on_ranks(2 * tp, train_with_hooks, config, tp, [])
    assert hooked[0][1] == 3 * len(WATCHED)
    for (weights, _), (expected, _) in zip(hooked, plain, strict=True):
        assert_matches(weights, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_of_millions_of_like_gradients_does_not_drift(dtype):
    gradients = [torch.full((3001, 1001), 0.1).to(dtype).T, torch.randn(7).to(dtype), torch.zeros(0)]
    parameter = torch.zeros(())
    parameter.tensor_model_parallel = True
    expected = torch.cat([each.double().flatten() for each in gradients]).norm().item()
    pairs = [(parameter, each.to(launch.local_device())) for each in gradients]
    assert gradient_norm(pairs, Group()) == pytest.approx(expected, rel=1e-6)
