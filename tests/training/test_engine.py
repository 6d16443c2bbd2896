import math
from dataclasses import replace

import pytest
import torch

from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.run_config import OptimizerConfig
from tests.models import GPT, sample
from tests.parallel.test_fpdt import chunked
from tests.ranks import on_ranks
from tests.training.runs import ADAM, FPDT, MODELS, SGD, assert_same_tensors, pretrain, refusal
from tests.training.test_matrix import assert_same_run


def check_skip(zero_stage, offload):
    from megatron.training.engine import Engine

    mesh = Mesh(tp=2)
    config = OptimizerConfig(zero_stage=zero_stage, cpu_optimizer=offload)
    engine = Engine(lambda: GPTModel(GPT, mesh=mesh), GPT, config, mesh)
    ids, labels, _, loss_mask = (tensor.to(launch.local_device()) for tensor in sample())
    states, updates = [list(engine.state.tensors())], []
    for poisoned in (True, False):
        states[-1] = [values.clone() for _, _, values in states[-1]]
        loss, _ = engine(ids, labels=labels, loss_mask=loss_mask)
        engine.backward(loss * (math.nan if poisoned and mesh.world.rank == 3 else 1), 1)
        updates.append(engine.step(0.1, 0.1))
        states.append(list(engine.state.tensors()))
    engine.close()
    assert [update.skipped for update in updates] == [True, False]
    assert engine.state.steps == 1
    assert all(map(torch.equal, states[0], states[1]))
    assert all(new.isfinite().all() and not torch.equal(old, new) for old, (_, _, new) in zip(*states[1:], strict=True))


@pytest.mark.parametrize(("zero_stage", "offload"), [(0, False), (1, False), (2, True), (3, False), (3, True)])
def test_a_nan_gradient_on_one_rank_skips_the_step_on_all(zero_stage, offload):
    on_ranks(4, check_skip, zero_stage, offload)


@pytest.mark.parametrize(("stage", "path"), [(0, ""), (1, ""), (2, ""), (3, ""), (2, FPDT), (3, FPDT)])
def test_the_jsons_tuning_keys_do_not_change_the_result(stage, path, corpus, tmp_path):
    tuning = f"""{{
        "train_batch_size": 8, "gradient_clipping": 0.5, "steps_per_print": 1, "wall_clock_breakdown": true,
        "prescale_gradients": {str(stage < 2).lower()},
        "zero_optimization": {{
            "stage": {stage}, "overlap_comm": true, "contiguous_gradients": {str(stage != 1).lower()},
            "reduce_bucket_size": 500, "allgather_bucket_size": 500, "round_robin_gradients": true,
            "stage3_param_persistence_threshold": 10, "stage3_max_live_parameters": 1000,
            "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 500
        }}
    }}"""
    (tmp_path / "ds.json").write_text(tuning)
    flags = f"--deepspeed --deepspeed_config {tmp_path}/ds.json --ds-sequence-parallel-size 2"
    flags += " --tensor-model-parallel-size 2 --sequence-parallel --checkpoint-activations"
    plain, tuned = (f"{MODELS['gpt']} {SGD} --save {tmp_path}/{name}" for name in ("plain", "tuned"))
    assert_same_run(pretrain(4, corpus, tuned, flags, path), pretrain(1, corpus, plain))
    assert_same_tensors(tmp_path / "tuned", tmp_path / "plain")


def test_a_diverged_run_fails_on_every_rank_and_saves_nothing(corpus, tmp_path):
    message = refusal(2, corpus, MODELS["gpt"], ADAM, f"--lr 1e30 --train-iters 12 --eval-iters 0 --save {tmp_path}")
    assert "diverged" in message
    assert not any(tmp_path.iterdir())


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


def test_zero_3_holds_one_whole_layer_at_a_time_under_fpdt():
    assert on_ranks(2, most_gathered_layers, chunked(replace(GPT, num_layers=4), 5)) == [1, 1]
