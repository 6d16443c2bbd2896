"""Scripts that were written for Megatron-DeepSpeed."""

import json
import random
import runpy
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import megatron
from megatron.checkpointing import native
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.group import Group
from tests.checkpointing.test_upstream_files import UPSTREAM
from tests.models import assert_matches, sample
from tests.ranks import on_ranks
from tests.training.runs import (
    ADAM,
    INTERLEAVED,
    MODELS,
    SEQUENCE,
    SGD,
    _pretrain,
    assert_same_run,
    assert_same_tensors,
    latest,
    layout,
    saved_tensors,
    short,
    words,
)

EXAMPLE = Path(__file__).parents[2] / "examples/own_script/pretrain.py"
PIPE, CHUNKED = "--deepspeed", "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size 8"
EVEN = "--num-layers 4 --seq-length 16"


@contextmanager
def command_line(argv):
    """The kept ranks go on to run other tests."""
    from megatron.compat import global_vars
    from megatron.model import core_config

    with (
        mock.patch.object(sys, "argv", ["script", *map(str, argv)]),
        mock.patch.object(Mesh, "_default", None),
        mock.patch.object(core_config, "flags_config", core_config.flags_config),
    ):
        try:
            yield runpy.run_path(str(EXAMPLE))
        finally:
            global_vars.release_locks()  # as at a script's exit


def run_example(argv):
    with command_line(argv) as example:
        return _pretrain(argv, lambda _: example["main"]())


@pytest.mark.parametrize(
    ("model", "ranks", "replicas", "flags"),
    [
        ("gpt", 1, 1, ""),
        ("llama", 2, 2, "--use-flash-attn"),
        ("gpt", 2, 1, f"{layout(2)} {SEQUENCE}"),
        ("llama", 4, 1, f"{layout(2, pp=2)} {SEQUENCE} {INTERLEAVED}"),
        ("gpt", 4, 1, f"{layout(1, 2, 3, pp=2)} {PIPE} --no-pipeline-parallel"),
        ("llama", 4, 1, f"{layout(2, 2, 2)} {SEQUENCE} {CHUNKED} --use-flash-attn-v2"),
        ("gpt", 4, 2, f"{layout(pp=2, zero=3)} {PIPE} {INTERLEAVED}"),
        ("llama", 4, 1, f"{layout(2, 2, 1)} {PIPE} {SEQUENCE}"),
        ("llama", 4, 1, f"{layout(1, 2, 2, pp=2)} {PIPE} {CHUNKED}"),
    ],
    ids=short,
)
def test_a_script_trains_as_our_own_program_does(model, ranks, replicas, flags, corpus, one_process, tmp_path):
    # Each replica takes two micro-batches, and each interleaved stage needs a layer.
    sizes = f"--seq-length 16 --global-batch-size {4 * replicas} --num-layers {4 if INTERLEAVED in flags else 2}"
    expected, folder = one_process(MODELS[model], SGD, sizes)
    argv = words(corpus, MODELS[model], SGD, sizes, flags, f"--save {tmp_path}")
    assert_same_run(on_ranks(ranks, run_example, argv)[-1], expected)
    assert_same_tensors(tmp_path, folder)


@pytest.mark.skipif(not UPSTREAM.exists(), reason="needs files recorded from Megatron-DeepSpeed")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt", ""),
        ("llama", ""),
        ("llama", layout(2)),
        ("gpt", f"{layout(pp=2)} {PIPE}"),
        ("llama", layout(zero=3)),
        ("gpt", layout(sp=2)),
        ("llama", f"{layout(sp=2)} {CHUNKED}"),
    ],
    ids=short,
)
def test_a_script_reproduces_upstreams_curves(name, flags):
    folder = UPSTREAM / "curves" / name
    curve = json.loads((folder / "curve.json").read_text())
    argv = [*curve["flags"].split(), *flags.split(), "--load", f"{folder}/start", "--data-path", f"{folder}/corpus"]
    result = on_ranks(2 if flags else 1, run_example, argv)[-1]
    assert result.column("loss").tolist() == pytest.approx([step["lm_loss"] for step in curve["steps"]], abs=1e-5)
    assert result.column("grad_norm").tolist() == pytest.approx([s["grad_norm"] for s in curve["steps"]], abs=5.1e-4)


def test_a_script_extends_grows_and_resumes_a_model_with_list_valued_fields(corpus, tmp_path):
    layers = "--num-attention-heads 4 --use-rotary-position-embeddings --no-rope-freq 2"
    window = "--attention-window 4 --attention-window-layers 1"
    on_ranks(1, run_example, words(corpus, layers, window, SGD, f"--save {tmp_path}/start"))
    longer = f"{SGD} --seq-length 32 --max-position-embeddings 32 --vocab-size 120 --use-flash-attn"
    scaling = "--rope-scaling longrope --rope-short-factors 1 1 1 2 --rope-long-factors 1 2 3 4"
    start = f"{longer} {scaling} --load {tmp_path}/start --finetune"
    on_ranks(1, _pretrain, words(corpus, start, f"--save {tmp_path}/ours"))
    (first,) = on_ranks(1, run_example, words(corpus, start, f"--save {tmp_path}/first --save-interval 1"))
    on_ranks(1, run_example, words(corpus, longer, f"--load {tmp_path}/first/iter_0000001 --save {tmp_path}/run"))
    assert "> rotary positions change from" in first.output
    assert "> the vocabulary grows from 101 to 121 words" in first.output
    assert_same_tensors(tmp_path / "run", tmp_path / "ours")


def test_a_script_is_told_that_its_square_mask_replaces_the_window(corpus):
    on_ranks(1, _warns_of_the_window, words(corpus, MODELS["gpt"], SGD, "--attention-window 4 --train-iters 1"))


def _warns_of_the_window(argv):
    with pytest.warns(UserWarning, match="replaces the model's attention window of 4 tokens"):
        run_example(argv)


def test_a_scripts_own_flags_losses_and_timers_are_logged(corpus):
    argv = words(corpus, MODELS["gpt"], SGD, layout(pp=2), "--log-easy-tokens 1e9 --timing-log-level 2")
    output = on_ranks(2, run_example, argv)[-1].output
    assert output.count("| easy tokens: 1.000000E+00 | loss scale") == 3
    assert output.count("| easy tokens value: 1.000000E+00 |") == 3
    assert [output.count(f"    {name} ...") for name in ("batch-generator", "forward-backward", "optimizer")] == [3] * 3


def refused_example(argv, change):
    from megatron.training import pretrain

    def provide_model(**stage):
        model = example["provide_model"](**stage)
        if change == "rate":
            megatron.get_args().lr = 1e-5
        return model

    def provide_datasets(counts):
        train, *others = example["provide_datasets"](counts)
        return Subset(train, range(megatron.get_args().rank * (change == "order"), 24)), *others

    with command_line(argv) as example, pytest.raises(UsageError) as raised:
        pretrain(provide_datasets, provide_model, None, example["forward_step"])
    return str(raised.value)


@pytest.mark.parametrize(
    ("ranks", "flags", "change", "message"),
    [
        (4, f"{layout(2, 2)} {SEQUENCE}", None, "--sequence-parallel with --ds-sequence-parallel-size"),
        (1, "", "rate", "a provider changed args.lr"),
        (2, layout(pp=2), "order", "different samples"),
        (1, "--kd", None, "distillation"),
    ],
    ids=short,
)
def test_what_would_train_wrongly_is_refused(ranks, flags, change, message, corpus):
    argv = words(corpus, MODELS["gpt"], SGD, flags)
    assert all(message in said for said in on_ranks(ranks, refused_example, argv, change))


def watch_globals(argv, folder):
    import deepspeed
    from megatron.core import mpu

    from megatron.checkpointing import save_checkpoint
    from megatron.training import pretrain
    from megatron.utils import calc_params_l2_norm

    seen = []

    def provide_model(pre_process, post_process):
        args = megatron.get_args()
        assert deepspeed.comm.is_initialized()
        assert (pre_process, post_process) == (mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage())
        assert (args.padded_vocab_size, args.params_dtype, args.train_iters, args.seed) == (104, torch.float32, 3, 5)
        assert args.deepspeed_config_dict["train_batch_size"] == 8
        assert args.deepspeed_config_dict["zero_optimization"]["stage"] == args.zero_stage == 2
        args.layernorm_epsilon = 0.5
        return example["provide_model"](pre_process, post_process)

    def forward_step(batches, model):
        seen.append((megatron.get_args().consumed_train_samples, megatron.get_num_microbatches()))
        return example["forward_step"](batches, model)

    with command_line(argv) as example:
        given = {"seed": 5, "deepspeed_config": {"zero_optimization": {"stage": 2}}}
        stages = pretrain(
            example["provide_datasets"],
            provide_model,
            None,
            forward_step,
            None,
            example["add_flags"],
            external_args=given,
        )
        megatron.get_args().save = folder
        save_checkpoint(7, stages, None, None)
        return sorted(set(seen)), calc_params_l2_norm(stages)


def test_the_globals_follow_the_run_and_the_checkpoint_describes_the_model_that_was_built(corpus, tmp_path):
    argv = words(corpus, MODELS["gpt"], SGD, EVEN, INTERLEAVED, "--pipeline-model-parallel-size 2 --eval-iters 0")
    argv += [*["--train-samples", "20", "--rampup-batch-size", "4", "4", "4"]]
    argv[argv.index("--train-iters") : argv.index("--train-iters") + 2] = []
    seen, norm = on_ranks(2, watch_globals, argv, str(tmp_path))[0]
    assert seen == [(0, 2), (4, 4), (12, 4)]
    assert latest(tmp_path).name == "iter_0000007"
    assert megatron.from_pretrained(tmp_path).config.layernorm_epsilon == 0.5
    weights = [tensor for (kind, _), tensor in saved_tensors(tmp_path).items() if kind == "weights"]
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(weights).item(), rel=1e-5)


def run_variant(argv):
    """It shuffles with the global generators, derives its config, and names its losses by micro-batch."""
    from megatron.arguments import core_transformer_config_from_args
    from megatron.training import pretrain

    def provide_datasets(counts):
        train = example["provide_datasets"](counts)[0]
        return Subset(train, random.sample(np.random.permutation(len(train)).tolist(), len(train))), None, None

    def provide_model(**stage):
        config = core_transformer_config_from_args(megatron.get_args())
        return GPTModel(replace(config, vocab_size=config.vocab_size + 2, rope_theta=2 * config.rope_theta), **stage)

    def forward_step(batches, model):
        output, reduce = example["forward_step"](batches, model)
        return output, lambda losses: (reduce(losses)[0], next(names))

    def main(_):
        with suppress(SystemExit):
            pretrain(provide_datasets, provide_model, None, forward_step, None, example["add_flags"])

    names = cycle([{"web": 1}, {"code": 100, "web": 3}])
    with command_line(argv) as example:
        return _pretrain(argv, main)


def test_a_script_that_shuffles_and_derives_its_config_resumes_in_a_pipeline(corpus, tmp_path):
    def run(ranks, flags):
        return on_ranks(ranks, run_variant, words(corpus, MODELS["llama"], SGD, flags))[-1]

    whole, folders = run(1, ""), f"--load {tmp_path} --save {tmp_path}"
    parts = run(2, f"{folders} --exit-interval 1"), run(2, f"{folders} {layout(pp=2)}")
    assert_matches(torch.cat([part.column("loss") for part in parts]), whole.column("loss"))
    assert [step.named_losses for part in parts for step in part.steps] == [{"web": 2, "code": 100}] * 3
    assert megatron.from_pretrained(tmp_path).config.vocab_size == 103


def norm_of_own_engine(argv):
    import deepspeed
    from megatron.core import mpu

    from megatron.training import get_model

    with command_line(argv) as example:
        config = megatron.initialize_megatron().deepspeed_config_dict
        (model,) = get_model(example["provide_model"])
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, mpu=mpu, config=config)
        ids, labels, mask, counted = (tensor.to(engine.device) for tensor in sample())
        engine.backward(engine(ids, None, mask, labels=labels, loss_mask=counted)[0])
        engine.step()
        return float(engine.get_global_grad_norm())


def test_an_engine_of_the_scripts_own_gets_the_whole_gradient_norm_under_tp(corpus):
    argvs = {tp: words(corpus, MODELS["gpt"], layout(tp, zero=1), "--global-batch-size 2") for tp in (1, 2)}
    one, split = (on_ranks(tp, norm_of_own_engine, argv)[0] for tp, argv in argvs.items())
    assert split == pytest.approx(one, rel=1e-5)


def own_loop(argv, steps):
    from megatron.checkpointing import load_checkpoint, save_checkpoint
    from megatron.training import get_model

    with command_line(argv) as example:
        megatron.initialize_megatron()
        (model,) = stages = get_model(example["provide_model"])
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        start = load_checkpoint(stages, optimizer, scheduler)
        for step in range(start, start + steps):
            ids, labels, mask, counted = (t.to(next(model.parameters()).device) for t in sample(seed=step))
            model(ids, None, mask, labels=labels, loss_mask=counted)[0].backward()
            Mesh.default().reduce_gradients(model)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            save_checkpoint(step + 1, stages, optimizer, scheduler)
    return start


def test_a_loop_of_the_scripts_own_resumes_in_another_layout(corpus, tmp_path):
    def run(ranks, flags, name, steps):
        folders = f"--save {tmp_path}/{name} --load {tmp_path}/{name}"
        return on_ranks(ranks, own_loop, words(corpus, MODELS["gpt"], ADAM, flags, folders), steps)[0]

    starts = run(1, "", "whole", 3), run(4, layout(2, pp=2), "parts", 2), run(2, layout(2), "parts", 1)
    assert starts == (0, 0, 2)
    assert_same_tensors(tmp_path / "parts", tmp_path / "whole")


def test_the_tokenizers_files_outlive_the_checkpoint_that_they_came_from(corpus, saved, tmp_path):
    source = native.NativeCheckpoint.find(saved)
    parts = native.logical_tensors(source.config).values()
    tensors, files = [("weights", part, source.read(part)) for part in parts], {"generation_config.json": b"{}"}
    native.save(tmp_path / "run", 0, source.config, tensors, {}, Group(), files)
    flags = f"--load {tmp_path}/run --save {tmp_path}/run --finetune --keep-checkpoints 1"
    on_ranks(1, own_loop, words(corpus, MODELS["gpt"], ADAM, flags), 2)
    (folder,) = (tmp_path / "run").glob("iter_*")
    assert (folder.name, (folder / "huggingface/generation_config.json").read_bytes()) == ("iter_0000002", b"{}")


def with_core_config(argv):
    from megatron.core.transformer import TransformerConfig

    from megatron.arguments import core_transformer_config_from_args

    with command_line(argv):
        ours = GPTModel(core_transformer_config_from_args(megatron.initialize_megatron()))
        sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 8, "kv_channels": 8, "ffn_hidden_size": 50}
        torch.manual_seed(1234)
        theirs = GPTModel(
            TransformerConfig(**sizes, num_query_groups=2, init_method_std=0.2, bias_activation_fusion=True)
        )
        assert_matches(theirs.eval()(sample()[0])[0], ours.eval()(sample()[0])[0])


def test_megatron_cores_config_takes_the_vocabulary_and_positions_from_the_flags(corpus):
    on_ranks(1, with_core_config, words(corpus, MODELS["gpt"]))


@pytest.mark.slow
def test_a_mistake_ends_a_script_with_one_line():
    result = subprocess.run([sys.executable, EXAMPLE, "--num-layer", "2"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("error: --num-layer is not a flag; did you mean --num-layers?\n")
    assert "Traceback" not in result.stderr
