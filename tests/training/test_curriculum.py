"""The DeepSpeed JSON's curriculum_learning. tests/training/test_matrix.py trains it with every other feature."""

import json
import re

import pytest
import torch
from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

from megatron.config import ModelConfig, arguments, finetune
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.training.batches import GlobalBatch, shortened
from megatron.training.schedule import Schedule
from megatron.verification.runs import short_run
from megatron.verification.shrink import shrink
from tests.arguments.command_line import argv, parse, refusal
from tests.checkpointing.test_upstream_files import UPSTREAM
from tests.compat.test_scripts import CHUNKED, PIPE, run_example
from tests.ranks import on_ranks
from tests.training.runs import MODELS, SEQUENCE, SGD, _pretrain, assert_same_run, layout, pretrain, short, words

slow = pytest.mark.slow


def section(kind="fixed_linear", shortest=4, longest=16, **config):
    config = config or {"total_curriculum_step": 8, "difficulty_step": 2}
    limits = {"min_difficulty": shortest, "max_difficulty": longest}
    return {"enabled": True, "curriculum_type": "seqlen", **limits, "schedule_type": kind, "schedule_config": config}


@pytest.fixture
def flag(tmp_path):
    def write(content):
        (tmp_path / "ds.json").write_text(json.dumps({"curriculum_learning": content}))
        return f"--deepspeed_config {tmp_path}/ds.json"

    return write


@pytest.mark.parametrize(
    "content",
    [
        section(shortest=8, longest=1021, total_curriculum_step=77, difficulty_step=8),
        section(shortest=13, longest=13),
        section("fixed_root", 16, 1024, total_curriculum_step=90, difficulty_step=16, root_degree=3),
        section("fixed_discrete", 3, 500, difficulty=[3, 40, 500], max_step=[5, 60]),
    ],
)
def test_the_lengths_are_deepspeeds(content, flag):
    run = parse(f"{flag(content)} --seq-length 1024 --max-position-embeddings 1024")
    curriculum, theirs = run.schedule.deepspeed_curriculum, CurriculumScheduler(content)
    expected = [theirs.update_difficulty(step) for step in range(1, 120)]
    assert [curriculum.length(step) for step in range(1, 120)] == expected
    assert set(expected) <= set(curriculum.lengths())
    assert curriculum.last_iteration == expected.index(expected[-1]) + 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (section(longest=32), "rises to 32 tokens, above --seq-length 16"),
        (section(shortest=20), "max_difficulty must be a whole number, 20 or more"),
        (section("custom"), 'schedule_type "custom" is not built'),
        (section() | {"curriculum_type": "vocabulary"}, "use seqlen"),
        (section() | {"enabled": "maybe"}, "must be true or false"),
        (section("fixed_root"), "schedule_config.root_degree is missing"),
        (section(total_curriculum_step=8, difficulty_step=2, root_degree=2), "root_degree is unknown here"),
        (section(total_curriculum_step=80, difficulty_step=8), "rounds down to no tokens"),
        (section("fixed_discrete", difficulty=[4, 8], max_step=[1, 2]), "2 difficulties and 2 values"),
        (section("fixed_discrete", difficulty=[8, 4], max_step=[1]), "do not fall"),
        (section("fixed_discrete", difficulty=[2, 8], max_step=[1]), "not within min_difficulty 4"),
        (True, "must be a section"),
    ],
)
def test_a_curriculum_that_cannot_be_followed_is_refused(content, message, flag):
    assert message in refusal(flag(content))


def test_finetune_refuses_it(flag):
    with pytest.raises(UsageError, match="finetune does not take curriculum_learning"):
        finetune.parse_finetune_args(flag(section()).split(), 1, lambda parser: finetune.add_flags(parser) or parser)


@pytest.mark.parametrize("longest", [12, 16])
@pytest.mark.parametrize("rampup", ["", "--rampup-batch-size 2 2 60"])
def test_a_run_in_tokens_ends_with_the_batch_that_reaches_them(rampup, longest, flag):
    for wanted in (1, 32, 33, 300, 641, 5000):
        flags = f"{flag(section(longest=longest))} --global-batch-size 8 --train-tokens {wanted} {rampup}"
        schedule = Schedule(parse(flags, without="--train-iters").schedule, 16, 1)
        iteration = samples = tokens = 0
        while tokens < wanted:
            iteration, batch = iteration + 1, schedule.batch_size(samples)
            samples, tokens = samples + batch, tokens + batch * schedule.sample_length(iteration)
        assert (schedule.train_iters, schedule.train_samples) == (iteration, samples)


def test_a_warm_up_that_fits_only_with_short_samples_is_accepted(flag):
    lengths = "--global-batch-size 8 --lr-warmup-iters 3 --lr-decay-tokens 300"
    assert "leaves no room" in refusal(lengths)
    assert parse(f"{lengths} {flag(section())}").schedule.lr_decay_tokens == 300


def test_verify_goes_through_the_whole_curriculum_in_its_few_steps(flag):
    content = section(shortest=64, longest=1024, total_curriculum_step=10001, difficulty_step=8)
    args = arguments.parse_pretrain_args(argv(f"{flag(content)} --seq-length 1024 --max-position-embeddings 1024"))
    run = short_run(args, 3, loads_weights=False)
    assert run.schedule.deepspeed_curriculum.lengths() == [64, 544, 1024]
    assert shrink(run).schedule.deepspeed_curriculum.lengths() == [2, 12, 24]


def test_every_tensor_of_a_sample_is_cut_along_its_tokens():
    def cut(sample):
        return next(shortened(GlobalBatch([iter([sample])], 1, 6, 36, 6), 4).micro_batches[0])

    text, mask = torch.arange(42).view(6, 7), torch.rand(6, 1, 6, 6)
    result = cut({"text": text, "more": [text[:, 1:], mask, text[:, 0], "name"]})
    assert torch.equal(result["text"], text[:, :5])
    assert all(map(torch.equal, result["more"], [text[:, 1:5], mask[..., :4, :4], text[:, 0]]))
    with pytest.raises(UsageError, match="finds nothing to cut"):
        cut({"text": text[:, :5]})


def test_the_model_cuts_its_inputs_to_curriculum_seqlen():
    config = ModelConfig(num_layers=1, hidden_size=16, num_attention_heads=2, max_position_embeddings=8, vocab_size=20)
    model = GPTModel(config, mesh=Mesh.single()).eval()
    ids, labels = torch.randint(20, (2, 2, 8))
    positions, mask = torch.arange(8).expand(2, 8), torch.ones(1, 1, 8, 8).triu(1).bool()
    losses, _ = model(ids, positions, mask, labels=labels, curriculum_seqlen=5)
    torch.testing.assert_close(losses, model(ids, positions, mask, labels=labels)[0][:, :5])


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, f"{layout(2)} {SEQUENCE}"),
        pytest.param(2, layout(sp=2), marks=slow),
        pytest.param(4, f"{layout(1, 2, pp=2)} {PIPE} {CHUNKED}", marks=slow),
    ],
    ids=short,
)
def test_a_script_that_knows_nothing_of_it_follows_it(ranks, flags, flag, corpus):
    common = MODELS["llama"], SGD, "--seq-length 16", flag(section(total_curriculum_step=4, difficulty_step=2))
    result = on_ranks(ranks, run_example, words(corpus, *common, flags))[-1]
    assert_same_run(result, pretrain(1, corpus, *common))
    assert result.column("consumed_tokens").tolist() == [48, 128, 224]
    logged = re.findall(r"\| curriculum seqlen: +(\d+) \| actual seqlen: +\1 \|", result.output)
    assert logged == ["6", "10", "12"]


@pytest.mark.parametrize(("iterations", "warns"), [(8, True), (2, False)], ids=["unfinished", "finished"])
def test_resuming_without_an_unfinished_curriculum_warns(iterations, warns, flag, corpus, tmp_path):
    common = MODELS["gpt"], SGD, "--seq-length 16"
    curriculum = flag(section(total_curriculum_step=iterations, difficulty_step=2))
    pretrain(1, corpus, *common, curriculum, f"--save {tmp_path}/run --exit-interval 2")
    assert "warning" not in pretrain(1, corpus, *common, curriculum, f"--load {tmp_path}/run").output
    output = pretrain(1, corpus, *common, f"--load {tmp_path}/run").output
    assert ("warning: a curriculum had cut the saved run's samples to 8 tokens" in output) == warns
    assert ("warning" in output) == warns


def refused_script(argv):
    with pytest.raises(UsageError, match=r"a length of 5, but .* multiples of 2"):
        run_example(argv)


def test_lengths_that_a_script_could_not_split_are_refused_at_the_start(flag, corpus):
    odd = flag(section("fixed_discrete", 4, 8, difficulty=[4, 5], max_step=[100]))
    on_ranks(2, refused_script, words(corpus, MODELS["gpt"], SGD, odd, layout(sp=2)))


@pytest.mark.skipif(not UPSTREAM.exists(), reason="needs files recorded from Megatron-DeepSpeed")
@pytest.mark.parametrize(("name", "program"), [("curve", _pretrain), ("curve_warmup_tokens", run_example)])
def test_upstreams_curves_are_followed(name, program, tmp_path):
    folder = UPSTREAM / "curriculum"
    curve = json.loads((folder / f"{name}.json").read_text())
    (tmp_path / "ds.json").write_text(json.dumps(curve["ds_config"]))
    paths = f"--deepspeed_config {tmp_path}/ds.json --load {folder}/start --data-path {folder}/corpus"
    (result,) = on_ranks(1, program, f"{curve['flags']} {paths}".split())
    names = {"loss": "lm_loss", "grad_norm": "engine_grad_norm", "sample_length": "seq_length"}
    for ours in (*names, "learning_rate", "consumed_tokens"):
        expected = [step[names.get(ours, ours)] for step in curve["steps"]]
        assert result.column(ours).tolist() == pytest.approx(expected, abs=1e-9 if ours == "learning_rate" else 1e-5)
