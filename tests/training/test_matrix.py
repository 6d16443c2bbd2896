"""Every pair of the features in tests/features.py trains as a plain float64 loop does."""

import pytest
import torch

from tests.features import Combination, all_training_arrays
from tests.training.charts import require_tensorboard
from tests.training.combined import check_run
from tests.training.runs import ADAM, MODELS, assert_same_run, assert_same_tensors, layout, pretrain, saved_tensors

NARROW, WIDE = all_training_arrays()


@pytest.mark.parametrize("row", [*NARROW, *(pytest.param(row, marks=pytest.mark.slow) for row in WIDE)], ids=str)
def test_a_combination_trains_as_a_plain_loop_does(row, corpus, tmp_path):
    check_run(row, corpus, tmp_path)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("model", [["gpt"], ["llama", "reset-attention-mask"]], ids=["gpt", "llama"])
def test_one_process_trains_as_a_plain_loop_does(model, optimizer, corpus, tmp_path):
    check_run(Combination(*model, optimizer), corpus, tmp_path, schedule="--lr-warmup-iters 1")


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
