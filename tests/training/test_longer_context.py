"""--finetune with a new rotary base or scaling."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import megatron
from tests.checkpointing.sources import convert, load_hf, make_hf
from tests.models import assert_matches
from tests.training.runs import _refusal, assert_same_tensors, layout
from tests.training.test_finetune import NUMBERS, train

EXAMPLE = Path(__file__).parents[2] / "examples/extend_context/run.py"
LONG_IDS = torch.randint(101, (2, 80), generator=torch.Generator().manual_seed(1))
LONGER = f"{NUMBERS} --seq-length 80"  # the models' own length is 32
ORIGINAL = "original_max_position_embeddings"
SHORT, LONG = [1.0, 1.1, 1.2, 1.3], [1.5, 2.0, 3.0, 4.0]
LONGROPE = (
    f"--rope-scaling longrope --rope-short-factors {' '.join(map(str, SHORT))} "
    f"--rope-long-factors {' '.join(map(str, LONG))}"
)


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        ("llama", "--rotary-base 50000", {"rope_type": "default", "rope_theta": 50000}),
        ("llama", "--rope-scaling linear", {"rope_type": "linear", "factor": 2.5}),
        ("qwen2", "--rope-scaling yarn", {"rope_type": "yarn", "factor": 2.5, ORIGINAL: 32}),
        ("llama3", "--rope-scaling yarn", {"rope_type": "yarn", "rope_theta": 30, "factor": 5.0, ORIGINAL: 16}),
        ("llama3", "--rope-type rope", {"rope_type": "default", "rope_theta": 30}),
        (
            "llama",
            LONGROPE,
            {"rope_type": "longrope", "factor": 2.5, ORIGINAL: 32, "short_factor": SHORT, "long_factor": LONG},
        ),
    ],
    ids=["base", "linear", "yarn", "another kind", "no scaling", "longrope"],
)
def test_transformers_follows_the_export_of_an_extended_model(source, flags, expected, corpus, tmp_path):
    original = make_hf(tmp_path / "in", source)
    # Under warm-up the first update has a rate of zero, so the weights are still the original's.
    result = train(1, corpus, LONGER, flags, f"--load {tmp_path}/in --finetune --save {tmp_path}/run --exit-interval 1")
    assert "> rotary positions change from" in result.output
    assert "warning" not in result.output

    by_hand = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "in", max_position_embeddings=80, rope_parameters={"rope_theta": 10000.0} | expected
    )
    exported = load_hf(convert(tmp_path / "run", tmp_path / "out", "hf"))
    logits = megatron.from_pretrained(tmp_path / "run")(LONG_IDS)[0]
    assert_matches(logits, by_hand(LONG_IDS).logits)
    assert_matches(logits, exported(LONG_IDS).logits)
    assert not torch.allclose(logits, original(LONG_IDS).logits, atol=1e-3)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["max_position_embeddings"] == 80
    assert written["rope_parameters"].items() >= expected.items()
    assert "low_freq_factor" not in written["rope_parameters"]


def test_an_extended_run_resumes_with_its_rotary_flags_and_without_them(corpus, tmp_path):
    make_hf(tmp_path / "in")
    start, again = f"--load {tmp_path}/in --finetune", f"--load {tmp_path}/run"
    whole = train(1, corpus, LONGER, start, f"--rope-scaling yarn --save {tmp_path}/whole")
    one_step = f"{LONGER} --save {tmp_path}/run --exit-interval 1"
    parts = [
        train(2, corpus, one_step, start, "--rope-scaling yarn", layout(sp=2)),
        train(1, corpus, one_step, again, "--rope-scaling yarn"),
        train(1, corpus, one_step, again),
    ]
    assert [part.steps[0].loss for part in parts] == pytest.approx(whole.column("loss").tolist(), rel=1e-5)
    assert not any("rotary positions" in part.output for part in parts[1:])
    assert_same_tensors(tmp_path / "run", tmp_path / "whole")
    message = train(1, corpus, one_step, again, "--rope-scaling-factor 3", run=_refusal)
    assert "rope_scaling_factor is 2.5 there but 3.0 here (allowed with --finetune)" in message


def test_a_scaling_can_be_tried_without_training_and_a_length_without_one_gets_a_warning(corpus, tmp_path):
    make_hf(tmp_path / "plain")
    scaling = {"rope_type": "linear", "factor": 2.5, "rope_theta": 10000.0}
    scaled = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", rope_parameters=scaling)
    scaled.save_pretrained(tmp_path / "scaled")
    flags = f"{LONGER} --skip-train --eval-iters 1 --split 50,50,0"
    plain = train(1, corpus, flags, f"--load {tmp_path}/plain")
    tried = train(1, corpus, flags, f"--load {tmp_path}/plain --rope-scaling linear")
    expected = train(1, corpus, flags, f"--load {tmp_path}/scaled")
    assert tried.validation == expected.validation != plain.validation
    assert "> warning: 80 tokens are more than the model's own 32" in plain.output
    assert "--rope-scaling yarn" in plain.output


@pytest.mark.slow
def test_the_example_extends_a_model_on_the_users_text(tmp_path):
    make_hf(tmp_path / "in")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(101)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.TokenizersBackend(tokenizer_object=words, eos_token="w2").save_pretrained(tmp_path / "in")
    (tmp_path / "text.txt").write_text(" ".join(f"w{10 + n % 50}" for n in range(2000)))
    flags = f"{tmp_path}/out --model {tmp_path}/in --text {tmp_path}/text.txt --seq-length 64 --train-iters 4"
    output = subprocess.run([sys.executable, EXAMPLE, *flags.split()], check=True, stdout=subprocess.PIPE, text=True)

    assert "\n| 56-63 | " in output.stdout
    scaled, trained = (json.loads((tmp_path / f"out/{name}.json").read_text()) for name in ("scaled", "trained"))
    assert trained["loss"]["mean"] < scaled["loss"]["mean"]
    assert load_hf(tmp_path / "out/huggingface").config.rope_parameters["factor"] == 2
