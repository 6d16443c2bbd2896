"""Scripts that were written for Megatron-DeepSpeed, with experts."""

import pytest
import torch

import megatron
from megatron.errors import UsageError
from tests.checkpointing.test_upstream_files import UPSTREAM, check_the_curve_with_experts
from tests.compat.test_scripts import PIPE, command_line, norm_of_own_engine, own_loop, run_example
from tests.ranks import on_ranks
from tests.training.runs import ADAM, MODELS, SGD, assert_same_tensors, layout, short, words

EXPERTS = f"{MODELS['gpt']} --num-experts 3 --expert-interval 1 --disable-moe-token-dropping"
EP = "--moe-expert-parallel-size"


@pytest.mark.skipif(not UPSTREAM.exists(), reason="needs files recorded from Megatron-DeepSpeed")
def test_a_script_reproduces_upstreams_curve_with_expert_parallelism():
    check_the_curve_with_experts(2, run_example)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(4, f"{EP} 2 {layout(zero=3)}"), pytest.param(4, f"{EP} 2 {layout(pp=2)} {PIPE}", marks=pytest.mark.slow)],
    ids=short,
)
def test_a_script_trains_experts_as_our_own_program_does(ranks, flags, corpus, one_process, tmp_path):
    _, folder = one_process(EXPERTS, SGD)
    on_ranks(ranks, run_example, words(corpus, EXPERTS, SGD, flags, f"--save {tmp_path}"))
    assert_same_tensors(tmp_path, folder)


def test_a_loop_of_the_scripts_own_resumes_with_other_expert_parallelism(corpus, tmp_path):
    def run(ranks, name, steps):
        folders = f"--save {tmp_path}/{name} --load {tmp_path}/{name}"
        return on_ranks(ranks, own_loop, words(corpus, EXPERTS, ADAM, f"{EP} {ranks}", folders), steps)[0]

    assert (run(1, "whole", 3), run(2, "parts", 1), run(4, "parts", 1), run(1, "parts", 1)) == (0, 0, 1, 2)
    assert_same_tensors(tmp_path / "parts", tmp_path / "whole")


def figures(argv):
    from megatron.core import mpu

    from megatron.training import get_model
    from megatron.utils import calc_params_l2_norm, get_parameters_in_billions

    with command_line(argv) as example:
        megatron.initialize_megatron()
        model = get_model(example["provide_model"])
        groups = mpu.get_expert_model_parallel_group(), mpu.get_expert_data_parallel_group()
        sizes = *map(torch.distributed.get_world_size, groups), mpu.get_data_parallel_world_size()
        return calc_params_l2_norm(model), get_parameters_in_billions(model), sizes


def test_the_norm_and_the_count_have_each_expert_once(corpus):
    ((norm, count, sizes),) = on_ranks(1, figures, words(corpus, EXPERTS, SGD))
    assert sizes == (1, 1, 1)
    assert on_ranks(4, figures, words(corpus, EXPERTS, SGD, f"{EP} 4")) == [(pytest.approx(norm), count, (4, 1, 4))] * 4


def refused_engine(argv):
    with pytest.raises(UsageError, match="different experts"):
        norm_of_own_engine(argv)


def test_an_engine_of_the_scripts_own_is_refused_with_expert_parallelism(corpus):
    on_ranks(2, refused_engine, words(corpus, EXPERTS, SGD, f"{EP} 2"))
