import json
import os
import random
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.cli import verify
from megatron.config.run import ParallelConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.training import loop  # noqa: F401 (DeepSpeed must not be imported under the stand-in GPUs)
from megatron.verification import trial
from megatron.verification.shrink import shrink
from tests.arguments.command_line import parse
from tests.parallel.test_placement import visible_gpus
from tests.training.runs import FPDT, INTERLEAVED, MODELS, layout

SMALL = f"{MODELS['gpt']} --num-layers 2 --hidden-size 32 --seq-length 15 --max-position-embeddings 16"
LLAMA_70B = """--num-layers 81 --hidden-size 8192 --ffn-hidden-size 28673 --num-attention-heads 64
    --num-key-value-heads 8 --seq-length 131073 --swiglu --normalization rmsnorm --disable-bias-linear
    --use-rotary-position-embeddings --micro-batch-size 4 --global-batch-size 1024
    --train-samples 100000000 --lr 1e-4 --lr-warmup-samples 100000
    --data-path absent --tokenizer-type NullTokenizer --vocab-size 128000 --reset-attention-mask"""


def run(capsys, *flags):
    try:
        verify.main(" ".join(flags).split())
    except SystemExit as stop:
        return stop.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


@pytest.mark.slow
def test_a_large_model_shrinks_and_matches_in_both_precisions_and_nothing_is_written(capsys, tmp_path):
    fpdt = "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size 32768"
    code, output = run(
        capsys, LLAMA_70B, layout(1, 2, 3, pp=2), INTERLEAVED, fpdt, f"--bf16 --shrink --save {tmp_path}"
    )
    assert (code, output.count("\nMATCH")) == (0, 2)
    assert "64 query and 8 K/V heads" in output
    assert len(re.findall(r"^layers\.0\.\S+ +\de?\.\de.\d\d +\d\.\de.\d\d", output, re.MULTILINE)) == 2 * 9
    assert not any(tmp_path.iterdir())


class MissingReduction(trial.RandomTask):
    def model(self, config, stage, initializer):
        model = super().model(config, stage, initializer)
        model.encoder.layers[0].post_attention_layernorm.group = Group()
        return model


class DoubledGradient(trial.RandomTask):
    """Adam's updates would hide it."""

    def loss(self, batches, model):
        loss, named = super().loss(batches, model)
        return loss + (loss - loss.detach()) * (model.mesh.world.size > 1), named


class SlightlyWrongGradient(trial.RandomTask):
    """Rounding moves this model's gradients by about 5e-7."""

    def model(self, config, stage, initializer):
        model = super().model(config, stage, initializer)
        if model.mesh.world.size > 1:
            for parameter in model.encoder.layers[1].mlp.dense_4h_to_h.parameters():
                parameter.register_hook(lambda grad: grad * (1 + 3e-6))
        return model


@pytest.mark.parametrize(
    ("task", "flags", "first"),
    [
        (MissingReduction, f"{layout(2)} --sequence-parallel", "gradient of layers.0.mlp_norm."),
        (DoubledGradient, layout(zero=2), "gradient of final_norm."),
        (SlightlyWrongGradient, layout(2), "gradient of layers.1.mlp.down."),
    ],
)
def test_a_planted_fault_is_caught_where_it_starts(task, flags, first, capsys, monkeypatch):
    monkeypatch.setattr(trial, "RandomTask", task)
    code, output = run(capsys, SMALL, flags)
    assert code == 1
    assert f"MISMATCH: the first to depart is the {first}" in output


def test_weights_that_magnify_rounding_match_unless_a_tolerance_is_typed(capsys):
    flags = SMALL, layout(2), "--init-method-std 3"
    code, output = run(capsys, *flags)
    assert code == 0
    floor = float(re.search(r"rounding floor .* gradient (\S+), weight", output)[1])
    assert floor > 1e-5  # ten times what small weights give
    assert run(capsys, *flags, f"--tolerance {floor / 100}")[0] == 1


def test_it_starts_from_a_checkpoint_with_the_replicas_that_the_json_implies(saved, capsys, tmp_path):
    sizes = {"train_batch_size": 6, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    (tmp_path / "ds.json").write_text(json.dumps(sizes))
    code, output = run(capsys, f"--load {saved} --seq-length 15 --deepspeed_config {tmp_path}/ds.json --steps 2", FPDT)
    assert code == 0
    assert "DP 3" in output
    assert f"from {saved}/iter_0000002" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps 0"),
        (layout(16), "each rank needs a head"),
        ("--optimizer-backend apex", "apex cannot run"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(flags, message, capsys):
    with pytest.raises(UsageError, match=message):
        run(capsys, SMALL, flags)


@pytest.mark.parametrize("seed", range(40))
def test_shrinking_keeps_what_matters_to_the_layout(seed):
    rng = random.Random(seed)
    tp, sp, pp = (rng.choice([1, 2, 3, 4]) for _ in range(3))
    flags = f"""--num-layers {rng.randint(pp, 40)} --hidden-size 4096 --num-attention-heads 32 --num-key-value-heads 4
        --ffn-hidden-size {rng.randint(9000, 9999)} --seq-length {rng.randint(4000, 5000)}
        --max-position-embeddings 5000
        --micro-batch-size 4 --global-batch-size {8 * rng.randint(1, 50)} {layout(tp, sp, 1, pp)}
        --use-rotary-position-embeddings --rotary-percent {rng.choice([1, 0.25, 1 / 64])}"""
    flags += f" --num-layers-per-virtual-pipeline-stage {rng.randint(1, 4)}" * (seed % 2)
    flags += f" {FPDT} --ds-sequence-parallel-fpdt-chunk-size {rng.randint(900, 3000)}" * (seed % 3 == 0)
    large = parse(flags, world_size=2 * tp * sp * pp)
    large = replace(large, model=replace(large.model, vocab_size=rng.randint(50000, 60000)))
    small = shrink(large)

    def facts(run):
        model, length, chunk = run.model, run.data.seq_length, run.model.chunk_size
        stages = run.parallel.stages_per_rank(model.num_layers)
        cut = (chunk % (tp * sp), length % chunk % (tp * sp), length % chunk > 0) if chunk else length % (tp * sp)
        return (
            *(model.num_attention_heads, model.num_key_value_heads, model.rotary_percent, cut),
            *(model.ffn_hidden_size % tp, model.vocab_size % tp, stages > 1, model.num_layers % (stages * pp) > 0),
            run.schedule.global_batch_size // (2 * run.schedule.micro_batch_size) % pp,
        )

    assert facts(small) == facts(large)
    assert max(small.model.ffn_hidden_size, small.model.vocab_size, small.data.seq_length) < 200
    assert small.model.num_layers < 6 * pp


@pytest.mark.parametrize(
    ("gpus", "backend", "gpu", "said"),
    [(1, "gloo", 0, "1 GPU that the 4 ranks share over gloo"), (2, "gloo", 1, "2 GPUs that"), (4, "nccl", 3, "GPUs")],
)
def test_with_too_few_gpus_the_ranks_share_them(gpus, backend, gpu, said, tmp_path):
    variables = dict.fromkeys(("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    four_ranks = mock.Mock(parallel=ParallelConfig(world_size=4))
    with visible_gpus("abcd"[:gpus], **variables) as patch:
        for module, name in ((os, "dup2"), (os, "sched_setscheduler"), (torch, "set_num_threads")):
            patch.setattr(module, name, lambda *_: None)
        patch.setattr(dist, "init_process_group", start := mock.Mock(side_effect=InterruptedError))
        assert trial.describe_devices(4).startswith(said)
        with pytest.raises(InterruptedError):
            trial._rank(3, four_ranks, tmp_path, trial.RandomTask, gpus)
        assert (start.call_args.args[0], torch.cuda.current_device()) == (backend, gpu)


def test_shrinking_keeps_each_kind_of_layer_and_longropes_two_sets_of_factors():
    factors = " ".join(str(1 + index) for index in range(32))
    large = parse(f"""--num-layers 12 --hidden-size 256 --seq-length 4096 --max-position-embeddings 4096
        --use-rotary-position-embeddings --no-rope-freq 4 --attention-window 512 --attention-window-layers 0 1 2 3 4
        --rope-scaling longrope --rope-scaling-factor 4 --rope-original-max-position-embeddings 1024
        --rope-short-factors {factors} --rope-long-factors {factors}""")
    small = shrink(replace(large, model=replace(large.model, vocab_size=1000)))
    assert (small.model.windows, small.model.layers_without_rotary) == ([8, None], (1,))
    assert small.model.rope_short_factors == small.model.rope_long_factors == (1, 9, 17, 25)
    assert small.data.seq_length == 4 * small.model.rope_original_max_position_embeddings
