import subprocess
import sys

import pytest

from megatron.config.adoption import adopt
from megatron.config.arguments import parse_args, parse_run, run_config_from_args
from megatron.errors import UsageError
from tests.arguments.command_line import argv, parse, refusal


def test_flags_reach_their_configs():
    run = parse(
        "--swiglu --ffn-hidden-size 48 --disable-bias-linear --use-rotary-position-embeddings --bf16 "
        "--rotary-position-embeddings-theta 5e5 --tensor-model-parallel-size 2 --data-path 1 a 2 b --no-save-optim "
        "--tokenizer-type ByteTokenizer --loss-scale-window 50 --seed 3 --no-log-learnig-rate-to-tensorboard",
        world_size=4,
    )
    assert (run.model.activation, run.model.add_bias_linear, run.model.rope_theta) == ("swiglu", False, 500000)
    assert (run.parallel.data_parallel_size, run.parallel.distributed_backend) == (2, None)
    assert (run.data.data_path, run.data.dataloader_type) == (("1", "a", "2", "b"), "single")
    assert (run.checkpoint.no_save_optim, run.checkpoint.no_load_optim) == (True, False)
    assert (run.tokenizer.tokenizer_type, run.loop.seed) == ("ByteTokenizer", 3)
    assert repr(run.optimizer.loss_scale_window) == "50"
    assert not run.logging.log_learning_rate_to_tensorboard


def test_the_vocabulary_size_belongs_to_the_tokenizer():
    run = parse("--vocab-size 99")
    assert (run.tokenizer.tokenizer_type, run.tokenizer.vocab_size, run.model.vocab_size) == (
        "GPT2BPETokenizer",
        99,
        None,
    )


def test_the_global_batch_defaults_to_a_micro_batch_on_each_replica():
    assert parse("--ds-sequence-parallel-size 2", world_size=6).schedule.global_batch_size == 6


def test_unfusing_the_bias_makes_gelu_exact():
    assert (parse().model.activation, parse("--no-bias-gelu-fusion").model.activation) == ("gelu_tanh", "gelu")


def test_rotary_models_need_no_longest_position():
    run = parse("--use-rotary-position-embeddings", without="--max-position-embeddings")
    assert run.model.max_position_embeddings is None


@pytest.mark.parametrize(
    ("alias", "meaning", "without"),
    [
        ("--encoder-num-layers 3", "--num-layers 3", "--num-layers"),
        ("--encoder-seq-length 8", "--seq-length 8", "--seq-length"),
        ("--recompute-activations", "--recompute-granularity selective", ""),
        ("--recompute-granularity full", "--recompute-granularity full --recompute-method uniform", ""),
        (
            "--checkpoint-activations --checkpoint-num-layers 2",
            "--recompute-granularity full --recompute-num-layers 2",
            "",
        ),
        ("--deepscale", "--zero-stage 1", ""),
        ("--deepspeed", "--zero-stage 1", ""),
        ("--deepspeed --zero-stage 0", "", ""),
        ("--cpu-optimizer", "--cpu-optimizer --zero-stage 1", ""),
        ("--use-distributed-optimizer", "--zero-stage 1", ""),
        ("--fp16 --loss-scale 0", "--fp16", ""),
        ("--local_rank=1", "", ""),
    ],
)
def test_two_spellings_give_one_run(alias, meaning, without):
    assert parse(alias, without=without) == parse(meaning, without=without)


def test_all_missing_flags_are_named_at_once():
    with pytest.raises(UsageError) as caught:
        parse_run([])
    for name in ("--num-layers", "--hidden-size", "--seq-length", "--lr", "--max-position-embeddings", "--train-iters"):
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden 32", "--hidden is not a flag"),
        ("--swigl", "did you mean --swiglu?"),
        ("--swiglu true", "'true' belongs to no flag"),
        ("--num-layers two", "--num-layers: invalid int value: 'two'"),
        ("--encoder-num-layers 3", "--num-layers 2 contradicts --encoder-num-layers 3"),
        ("--checkpoint-activations --recompute-activations", "contradicts --checkpoint-activations"),
        ("--tensor-model-parallel-size 2", "world size 1 is not a multiple of --tensor-model-parallel-size 2"),
        ("--seq-length 17", "--seq-length 17 is above --max-position-embeddings 16"),
        ("--finetune", "add --load"),
        ("--min-lr 1", "--min-lr 1.0 is above --lr 0.01"),
        ("--train-samples 100", "--train-iters 10 and --train-samples 100 each set"),
        ("--lr-decay-iters 5 --lr-decay-tokens 50", "--lr-decay-iters 5 and --lr-decay-tokens 50 each set"),
        ("--lr-warmup-iters 2 --lr-warmup-fraction 0.1", "each set the warm-up"),
        ("--lr-warmup-samples 4", "--train-iters 10 counts iterations but --lr-warmup-samples 4"),
        ("--rampup-batch-size 2 2 8", "counts iterations but --rampup-batch-size 2 2 8"),
        ("--lr-warmup-iters 10", "--lr-warmup-iters 10 leaves no room for a decay that ends at --train-iters 10"),
        ("--lr-warmup-iters 2 --lr-decay-tokens 64", "ends at --lr-decay-tokens 64"),
        ("--start-weight-decay 0", "need --weight-decay-incr-style"),
        ("--weight-decay-incr-style linear", "needs --start-weight-decay"),
        ("--weight-decay-incr-style linear --start-weight-decay 2 --end-weight-decay 1", "it can only rise"),
        ("--override-opt_param-scheduler --use-checkpoint-opt_param-scheduler", "exclude each other"),
        ("--cpu-optimizer --zero-stage 0", "--cpu-optimizer needs ZeRO, but --zero-stage 0"),
        ("--fp16 --initial-loss-scale 1000", "use 512 or 1024"),
        ("--fp16 --min-loss-scale 0.5", "--min-loss-scale 0.5 is not a whole number; use 1"),
        ("--fp16 --min-loss-scale 8 --initial-loss-scale 4", "is above --initial-loss-scale"),
        ("--skip-train --eval-iters 0", "nothing to do"),
    ],
)
def test_a_bad_combination_is_refused_with_its_values(flags, message):
    assert message in refusal(flags)


@pytest.mark.parametrize(
    "flag",
    [
        *(
            f"--{name} 0"
            for name in ("micro-batch-size", "global-batch-size", "train-iters", "seq-length", "kv-channels")
        ),
        *(f"--{name} 0" for name in ("tensor-model-parallel-size", "log-interval", "eval-interval", "save-interval")),
        *(f"--{name} -1" for name in ("seed", "clip-grad", "lr-warmup-iters", "num-workers", "num-key-value-heads")),
        *("--lr nan", "--weight-decay inf", "--adam-beta2 1", "--zero-stage 4", "--loss-scale-window 1.5"),
        "--zero-reduce-bucket-size -1",
    ],
)
def test_a_value_out_of_range_is_refused(flag):
    name, value = flag.split()
    message = refusal(flag)
    assert message.startswith(f"{name} must be")
    assert f"not {value}" in message


def test_a_batch_that_does_not_divide_is_refused_with_two_that_do():
    assert refusal("--global-batch-size 12 --micro-batch-size 4", world_size=2) == (
        "--global-batch-size 12 is not a multiple of --micro-batch-size 4 x 2 data-parallel ranks; use 8 or 16"
    )


def test_each_rank_needs_a_query_head_but_heads_need_not_divide():
    assert parse("--ds-sequence-parallel-size 3", world_size=3).parallel.data_parallel_size == 1
    message = refusal("--tensor-model-parallel-size 2 --ds-sequence-parallel-size 3", world_size=6)
    assert "6 ranks, more than --num-attention-heads 4" in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rampup-batch-size 2 2", "three positive numbers"),
        ("--rampup-batch-size 2 0 10", "three positive numbers"),
        ("--rampup-batch-size 2 4 10", "cannot reach --global-batch-size 8"),
        ("--rampup-batch-size 10 2 10", "cannot reach --global-batch-size 8"),
        ("--rampup-batch-size 2 3 10", "step 3 is not a multiple of --micro-batch-size 2"),
        ("--train-samples 7", "less than one batch"),
    ],
)
def test_batches_that_cannot_be_run_are_refused(flags, message):
    assert message in refusal(f"--train-samples 100 --global-batch-size 8 {flags}", without="--train-iters")


def test_a_script_can_add_flags_and_defaults():
    def provider(parser):
        parser.add_argument("--colour", default="red")
        parser.set_defaults(hidden_dropout=0.0)
        return parser

    defaults = {"tokenizer_type": "HFTokenizer", "num_layers": 9, "seed": 9}
    args = parse_args(argv("--colour blue"), extra_args_provider=provider, args_defaults=defaults)
    assert (args.colour, args.hidden_dropout) == ("blue", 0)
    assert (args.tokenizer_type, args.num_layers, args.seed) == ("HFTokenizer", 2, 1234)


def test_a_script_keeps_its_flags_whose_names_lockstep_took_later():
    def provider(parser):
        group = parser.add_argument_group("mine")
        group.add_argument("--qk-layernorm", action="store_true")
        group.add_argument("--rope-type", default="spiral")
        group.add_argument("--rotary-base", type=int)
        group.add_argument("--input-gain", dest="embedding_scale", type=float, default="3")
        group.add_argument("--attention-window", type=int, default=5)

    args = parse_args(
        argv("--qk-layernorm --rotary-base 7 --tokenizer-type ByteTokenizer"), extra_args_provider=provider
    )
    model = run_config_from_args(args).model
    assert (model.qk_layernorm, model.rope_theta, model.embedding_scale, model.attention_window) == (False, 1e4, 1, 5)
    adopt(args, model, None)
    assert (args.qk_layernorm, args.rope_type, args.rotary_base, args.embedding_scale) == (True, "spiral", 7, 3)
    with pytest.raises(UsageError, match="adds --swiglu, which is a flag already"):
        parse_args(argv(""), extra_args_provider=lambda parser: parser.add_argument("--swiglu") and None)


@pytest.mark.parametrize(
    ("paths", "whole"), [("books", "/mnt/books"), ("2024", "/mnt/2024"), ("0.3 a 0.7 2024", "0.3 /mnt/a 0.7 /mnt/2024")]
)
def test_azures_download_folder_goes_in_front_of_paths_and_not_of_weights(paths, whole):
    assert parse(f"--aml-data-download-path /mnt --data-path {paths}") == parse(f"--data-path {whole}")
    assert "applies only to --data-path" in refusal(f"--aml-data-download-path /mnt --train-data-path {paths}")


def test_ignoring_unknown_flags_still_refuses_those_that_are_not_built():
    assert parse_args(argv("--colour blue"), ignore_unknown_args=True).num_layers == 2
    with pytest.raises(UsageError, match="--kd is not built"):
        parse_args(argv("--kd"), ignore_unknown_args=True)


def test_parsing_and_logging_load_no_heavy_dependency():
    code = (
        "import sys, megatron.arguments, megatron.training.logs, megatron.training.schedule;"
        "print([name for name in ('deepspeed', 'megatron.core', 'transformers') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
