"""A run of Megatron-DeepSpeed goes on from its checkpoint."""

import io
import json
import re
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import pytest
import torch
from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

from megatron.checkpointing.convert import convert
from megatron.checkpointing.formats import open_checkpoint
from tests.checkpointing.test_megatron_state import GPT, LLAMA
from tests.checkpointing.test_upstream_files import UPSTREAM
from tests.checkpointing.upstream_format import write
from tests.checkpointing.upstream_runs import RUN, write_plain
from tests.compat.test_scripts import run_example
from tests.ranks import on_ranks
from tests.training.runs import _pretrain, _refusal, latest, layout
from tests.training.test_curriculum import section

FLAGS = """
    --seq-length 15 --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --split 80,10,10 --num-workers 0
    --lr 0.01 --lr-decay-style linear --lr-warmup-iters 1 --weight-decay 0.1 --adam-beta1 0.5 --adam-beta2 0.75
    --eval-iters 1 --eval-interval 2 --attention-dropout 0 --hidden-dropout 0
"""
SCHEDULER = {  # one of the four updates was skipped
    **{"max_lr": 0.01, "min_lr": 0.0, "lr_decay_style": "linear", "num_steps": 24, "num_tokens": 360},
    **{"lr_warmup_steps": 8, "lr_warmup_tokens": None, "lr_decay_steps": 48, "lr_decay_tokens": None},
    **{"start_wd": 0.1, "end_wd": 0.1, "wd_incr_style": "constant", "wd_incr_steps": 48},
}
RECORDED = {  # and another layout for each
    "plain_tp2": layout(pp=2, zero=1),
    "bf16_plain_tp2": layout(zero=3),
    "dspipe_pp2": layout(tp=2),
    "zero1_dp2": layout(sp=2, zero=3),
    "bf16_zero1_dp2": layout(tp=2),
    "zero2_dp2": layout(pp=2),
    "zero3_dp2": layout(tp=2, zero=1),
}


def _recorded_cases():
    for name in RECORDED:
        for way in ("own layout", "other layout", "script", "converted"):
            is_quick = way == "other layout" and name in ("dspipe_pp2", "bf16_zero1_dp2", "zero3_dp2")
            yield pytest.param(name, way, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.skipif(not UPSTREAM.exists(), reason="needs files recorded from Megatron-DeepSpeed")
@pytest.mark.parametrize(("name", "way"), list(_recorded_cases()))
def test_a_recorded_run_goes_on_with_upstreams_losses(name, way, tmp_path):
    folder = UPSTREAM / "resume" / name
    curve, start = json.loads((folder / "curve.json").read_text()), folder / "ckpt"
    (tmp_path / "ds.json").write_text(json.dumps(curve.get("ds_config")))
    flags = curve["flags"].replace("ds_config.json", f"{tmp_path}/ds.json")
    if way == "other layout":
        flags = re.sub(r"--(deepspeed|tensor-model|pipeline-model).*", RECORDED[name], flags)
    if way == "converted":
        convert(open_checkpoint(start), start := tmp_path / "native", "native")
        flags += f" --save {start}"
    argv = f"{flags} --load {start} --data-path {folder}/corpus".split()
    result = on_ranks(2, run_example if way == "script" else _pretrain, argv)[-1]
    assert "unlike" not in result.output
    for ours, theirs in zip(result.steps, curve["steps"][4:], strict=True):
        assert ours.loss == pytest.approx(theirs["lm_loss"], abs=5e-3 if "bf16" in name else 1e-5)
        assert ours.learning_rate == pytest.approx(theirs["learning_rate"], rel=5e-4)
        assert (ours.iteration, ours.consumed_samples) == (theirs["iteration"], theirs["consumed_samples"])


def saved_run(root, corpus, config=GPT, change=lambda state: None, **options):
    def with_scheduler(state):
        state["opt_param_scheduler"] = SCHEDULER
        change(state)

    return write_plain(root, config, change=with_scheduler, data_path=[str(corpus)], **options)


def resume(corpus, flags, run=_pretrain):
    return on_ranks(1, run, f"{FLAGS} --data-path {corpus} {flags}".split())[0]


def listing(root):
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


def test_the_position_the_schedule_and_the_loss_scale_go_on(corpus, tmp_path):
    old = saved_run(tmp_path / "old", corpus, kind="fp16", dataloader_type="cyclic", data_parallel_size=2)
    before = listing(old)
    flags = f"--load {old} --save {tmp_path}/new --fp16 --loss-scale-window 3 --dataloader-type cyclic"
    result = resume(corpus, flags)
    assert [(step.iteration, step.consumed_samples, step.consumed_tokens) for step in result.steps] == [
        (5, 40, 600),
        (6, 48, 720),
    ]
    assert result.column("learning_rate").tolist() == pytest.approx([0.004, 0.002])
    assert result.column("loss_scale").tolist() == [128, 128]  # the third update in a row doubles it
    training = json.loads((latest(tmp_path / "new") / "manifest.json").read_text())["training"]
    assert (training["consumed_valid_samples"], training["shuffled_for"]) == (24, [2, 2])
    assert training["optimizer"]["steps"] == 3
    assert "order of the samples" not in result.output
    assert re.findall("unlike in Megatron-DeepSpeed, (.{12})", result.output) == ["the 27 rows ", "gradients ha"]

    # The job is started again as it was, and then as upstream's scripts would start it.
    saves = listing(latest(tmp_path / "new"))
    assert f"resume it with --load {tmp_path}/new" in resume(corpus, flags, _refusal)
    assert "is never written to" in resume(corpus, f"--load {old} --save {old}", _refusal)
    assert (listing(old), listing(latest(tmp_path / "new"))) == (before, saves)


def test_a_folder_of_upstreams_without_a_tracker_is_not_saved_to(corpus, tmp_path):
    (saved_run(tmp_path, corpus) / "latest_checkpointed_iteration.txt").unlink()
    assert "is never written to" in resume(corpus, f"--load {tmp_path}/iter_0000004 --save {tmp_path}", _refusal)


def test_the_start_says_where_the_run_will_differ(corpus, tmp_path):
    def couple(state):
        state["optimizer"]["param_groups"][0]["decoupled_weight_decay"] = False
        state["param_shapes"] = [{"weight": torch.Size([4, 4]), "bias": torch.Size([4])}]  # ZeRO-3's one group

    saved_run(tmp_path, corpus, replace(LLAMA, num_key_value_heads=4), couple, is_new=True)
    output = resume(corpus, f"--load {tmp_path} --hidden-dropout 0.1 --adam-beta2 0.9 --seed 7").output
    for words in ("the true rotary", "dropout draws", "is decoupled", "--adam-beta2 0.9 holds", "--seed was 1234"):
        assert words in output
    assert "weight decay is applied, which it left out under ZeRO-3" in output


@pytest.mark.parametrize(
    ("kind", "pp", "args", "has_zero", "expected"),
    [
        ("plain", 2, {"reset_attention_mask": True}, False, set()),
        ("plain", 1, {"reset_attention_mask": True, "use_flash_attn": True}, False, {"drops_document_masks"}),
        ("pipeline", 1, {"reset_attention_mask": True}, False, {"drops_document_masks"}),
        ("pipeline", 2, {}, False, {"miscounts_norm"}),
        ("pipeline", 2, {"fp16": True}, True, set()),
        ("engine", 1, {"fp16": True, "zero_stage": 1}, False, {"may_skip_loss_scaling"}),
        ("plain", 1, {"fp16": True}, False, {"may_skip_loss_scaling"}),
    ],
)
def test_a_runs_faults_are_told_from_its_files(kind, pp, args, has_zero, expected, tmp_path):
    write(tmp_path, GPT, kind, pp=pp, **RUN | args)
    if has_zero:
        (tmp_path / "global_step4/zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    upstream = open_checkpoint(tmp_path).training["upstream"]
    assert {name for name, value in upstream.items() if value is True} == expected


def test_the_start_names_masks_clipping_and_validation_only_where_they_differ(corpus, tmp_path):
    write(tmp_path, GPT, "pipeline", pp=2, reset_attention_mask=True, **RUN)
    common = FLAGS.replace("--train-iters 6", "--train-samples 48").replace("--lr-warmup-iters 1", "")
    common += f" --data-path {corpus} --load {tmp_path} --no-load-optim"
    for flags, differs in (("--reset-attention-mask --rampup-batch-size 4 4 40", True), ("--clip-grad 0", False)):
        (result,) = on_ranks(1, _pretrain, f"{common} {flags}".split())
        for words in ("ignored --reset-attention-mask", "by the true norm", "while the batch still grows"):
            assert (words in result.output) == differs, words


def test_a_save_without_the_optimizer_keeps_its_position(corpus, tmp_path):
    saved_run(tmp_path, corpus, change=lambda state: (state.pop("optimizer"), state.pop("opt_param_scheduler")))
    assert "has no optimizer state; add --no-load-optim" in resume(corpus, f"--load {tmp_path}", _refusal)
    result = resume(corpus, f"--load {tmp_path} --no-load-optim")
    assert result.column("learning_rate").tolist() == pytest.approx([0.002, 0])
    assert "the schedule follows the flags" in result.output


def test_a_release_and_a_changed_schedule_are_refused(corpus, tmp_path):
    saved_run(tmp_path, corpus)
    assert "lr is 0.02 by the flags but 0.01" in resume(corpus, f"--load {tmp_path} --lr 0.02", _refusal)
    (tmp_path / "iter_0000004").rename(tmp_path / "release")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    assert "no run to resume; add --finetune" in resume(corpus, f"--load {tmp_path}", _refusal)


def test_the_jsons_scheduler_goes_on_only_if_it_was_the_one_that_ran(corpus, tmp_path):
    params = {"warmup_min_lr": 0, "warmup_max_lr": 0.01, "warmup_num_steps": 10, "warmup_type": "linear"}
    (tmp_path / "ds.json").write_text(json.dumps({"scheduler": {"type": "WarmupLR", "params": params}}))
    flags = FLAGS.replace("--lr-decay-style linear --lr-warmup-iters 1", "")
    flags += f" --data-path {corpus} --deepspeed --deepspeed_config {tmp_path}/ds.json --load"
    saved_run(
        tmp_path / "json", corpus, change=lambda state: state.update(opt_param_scheduler={"last_batch_iteration": 2})
    )
    (result,) = on_ranks(1, _pretrain, f"{flags} {tmp_path}/json".split())
    assert result.column("learning_rate").tolist() == pytest.approx([0.003, 0.004])
    (message,) = on_ranks(1, _refusal, f"{flags} {saved_run(tmp_path / 'own', corpus)}".split())
    assert "WarmupLR by the flags but linear in the checkpoint" in message


def test_a_curriculum_and_its_decay_in_tokens_go_on(corpus, tmp_path):
    def after_four_iterations(state):  # of 4, 6, 6 and 8 tokens in each sample
        lengths = {"lr_warmup_steps": 16, "lr_warmup_tokens": 32, "lr_decay_tokens": 432}
        state.update(tokens=192, opt_param_scheduler=SCHEDULER | lengths | {"num_steps": 32, "num_tokens": 128})

    curriculum = section(longest=14)
    (tmp_path / "ds.json").write_text(json.dumps({"curriculum_learning": curriculum}))
    old = tmp_path / "old"
    position = {"curriculum_learning_legacy": True, "curriculum_seqlen": 8}
    scheduler = CurriculumScheduler(curriculum)
    saved_run(old, corpus, change=after_four_iterations, curriculum_scheduler=scheduler, **position)
    flags = f"--load {old} --lr-warmup-iters 2 --lr-decay-tokens 432"
    assert "cut the saved run's samples to 8 tokens, and this run's have all 15" in resume(corpus, flags).output
    result = resume(corpus, f"{flags} --deepspeed_config {tmp_path}/ds.json")
    assert "a curriculum had cut" not in result.output
    assert [(step.sample_length, step.consumed_tokens) for step in result.steps] == [(10, 272), (10, 352)]
    assert result.column("learning_rate").tolist() == pytest.approx([0.006, 0.004])


def _own_loop(argv):
    from megatron.checkpointing import load_checkpoint
    from megatron.initialize import initialize_megatron
    from tests.compat.test_scripts import command_line

    with command_line(argv) as example:
        args = initialize_megatron()
        model = example["GPTModel"](example["core_transformer_config_from_args"](args))
        optimizer = torch.optim.AdamW(model.parameters())
        iteration = load_checkpoint(model, optimizer)
        is_placed = all(torch.equal(optimizer.state[each]["exp_avg"], each / 2) for each in model.parameters())
        return iteration, args.consumed_train_samples, is_placed


def test_a_scripts_own_optimizer_gets_the_state(corpus, tmp_path):
    assert resume(corpus, f"--load {saved_run(tmp_path, corpus, tp=2)}", _own_loop) == (4, 32, True)


def _loading(argv, is_torchs=False):
    """What `load_checkpoint` prints, and the learning rate after it."""
    from megatron.checkpointing import load_checkpoint
    from megatron.initialize import initialize_megatron
    from megatron.optimizer import get_megatron_optimizer
    from megatron.training import get_model, get_optimizer_param_scheduler
    from tests.compat.test_scripts import command_line

    with command_line(argv) as example:
        initialize_megatron(example["add_flags"])
        model = get_model(example["provide_model"])
        optimizer = torch.optim.AdamW(model[0].parameters()) if is_torchs else get_megatron_optimizer(model)
        scheduler = get_optimizer_param_scheduler(optimizer)
        with redirect_stdout(io.StringIO()) as output:
            load_checkpoint(model, optimizer, scheduler)
        return output.getvalue(), optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("optimizer", ["megatron's", "for deepspeed", "torch's"])
def test_load_checkpoint_goes_on_with_the_schedule_and_says_where_the_run_will_differ(optimizer, corpus, tmp_path):
    def couple(state):
        state["optimizer"]["param_groups"][0]["decoupled_weight_decay"] = False
        state["param_shapes"] = [{"weight": torch.Size([4, 4]), "bias": torch.Size([4])}]  # ZeRO-3's one group

    saved_run(tmp_path, corpus, change=couple)
    flags = f"--load {tmp_path} --hidden-dropout 0.1 --adam-beta2 0.9"
    if optimizer == "for deepspeed":
        flags += " --deepspeed --no-pipeline-parallel"
    load = partial(_loading, is_torchs=optimizer == "torch's")
    output, rate = resume(corpus, flags, load)
    assert rate == pytest.approx(0.006)
    for words in ("QKV layout", "27 rows", "dropout draws", "is decoupled", "under ZeRO-3", "optimizer's 0.75"):
        assert words in output
    assert "unlike" not in resume(corpus, f"{flags} --finetune", load)[0]
