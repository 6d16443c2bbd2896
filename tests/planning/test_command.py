import json
import re
import subprocess
import sys

import pytest
import transformers

from megatron.config import finetune
from megatron.config.arguments import parse_run
from tests.planning.programs import in_one_process, plan

MODEL = "--num-layers 2 --hidden-size 1024 --num-attention-heads 8 --use-rotary-position-embeddings --vocab-size 4096"
JOB = f"{MODEL} --seq-length 16384 --global-batch-size 4 --bf16"
RUN = "--tokenizer-type NullTokenizer --train-iters 1 --lr 1"
MISTAKES = {
    f"{MODEL} --ranks 2": "--seq-length",
    f"{JOB} --ranks 0": "--ranks must be positive",
    f"{JOB} --device h1000": "--device h1000 is not known",
    f"{JOB} --device h100,memory=80GB": "a positive number without a unit",
    f"{JOB} --device h100,memry=80": "no figure 'memry'",
    f"{JOB} --ranks 6 --tensor-model-parallel-size 4": "--tensor-model-parallel-size 4",
    f"{JOB} --ranks 3 --only-this-layout": "--global-batch-size 4",
    f"{JOB} --ranks 2 --micro-batch-size 3": "--micro-batch-size 3",
    JOB.replace("--vocab-size 4096", ""): "--vocab-size",
    "--seq-length 8 --vocab-size 8": "--num-layers",
    f"{MODEL} --seq-length -1": "--seq-length must be positive",
    f"{JOB} --micro-batch-size 0": "--micro-batch-size must be positive",
    f"{JOB} --global-batch-size 0": "--global-batch-size must be positive",
    f"{JOB} --num-experts 2 --moe-expert-parallel-size 0": "--moe-expert-parallel-size must be positive",
    f"{JOB} --skip-train": "remove --skip-train",
    f"{MODEL} --seq-length 8 --num-experts 3 --moe-expert-parallel-size 3 --ranks 4": "among 4 ranks with --moe-expert",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config-alone")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaConfig(**sizes, vocab_size=1024).save_pretrained(folder)
    batches = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    (folder / "batches.json").write_text(json.dumps(batches))
    (folder / "empty.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 0}))
    cases = {
        "search": f"{JOB} --ranks 4 --ranks-per-node 2 --tensor-model-parallel-size 2 --candidates 2 --json",
        "loaded": f"--load {folder} --seq-length 64 --only-this-layout --json",
        "split": f"""--load {folder} --seq-length 16 --tensor-model-parallel-size 4 --data-path absent.jsonl
            --lora-rank 1 --only-this-layout --json""",
        "too large": f"""{JOB.replace("--global-batch-size 4", "")} --deepspeed_config {folder}/batches.json
            --only-this-layout --device h100,memory=0.5""",
        "empty batch": f"{MODEL} --seq-length 8 --deepspeed_config {folder}/empty.json",
        "another model": f"--load {folder} --seq-length 64 --num-layers 4",
    }
    return in_one_process(plan, "h100", cases | {flags: flags for flags in MISTAKES})


def layouts(result):
    document = json.loads(result["out"])
    assert list(document) == ["layouts"]
    return document["layouts"]


def test_the_layouts_are_accepted_by_a_run_keep_what_was_typed_and_come_best_first(results):
    found = layouts(results["search"])
    assert len({layout["flags"] for layout in found}) == 2
    assert found[0]["step_seconds"] <= found[1]["step_seconds"]
    for layout in found:
        run = parse_run(f"{JOB} {RUN} {layout['flags']}".split(), 4)
        assert run.parallel.tensor_model_parallel_size == 2
        assert layout["peak_bytes"] == sum(layout["parts"].values())
        assert min(layout["bytes_within_machines"], layout["bytes_between_machines"]) > 0


def test_a_folder_with_only_a_config_gives_the_models_own_bytes(results):
    (layout,) = layouts(results["loaded"])
    weights = 2 * 1024 * 256 + 2 * (4 * 256 * 256 + 3 * 256 * 512 + 2 * 256) + 256
    assert layout["parts"]["weights"] == 4 * weights
    assert layout["parts"]["optimizer"] == pytest.approx(8 * weights, abs=100)  # and each parameter's count of steps
    assert layout["bytes_within_machines"] == layout["bytes_between_machines"] == 0


def test_a_rank_is_not_charged_for_the_whole_model_that_is_built_for_its_shapes(results):
    assert layouts(results["split"])[0]["peak_bytes"] < layouts(results["loaded"])[0]["parts"]["weights"] / 2


def test_a_layout_that_is_judged_alone_is_shown_even_if_it_does_not_fit(results):
    assert re.search(r"weights .* gradients .* optimizer .* activations .* buffers", results["too large"]["out"])
    assert re.search(r"It does not fit: it needs [\d.]+ GiB .* 461 MiB can be used", results["too large"]["out"])


def test_a_file_of_conversations_means_finetune_even_if_it_is_absent(results):
    assert layouts(results["split"])[0]["global_batch_size"] == finetune.DEFAULTS["global_batch_size"]


def test_a_json_with_all_three_batch_sizes_gives_the_number_of_ranks(results):
    assert "Planning for 4 ranks" in results["too large"]["out"]


def test_a_json_with_an_empty_batch_is_refused(results):
    assert "--micro-batch-size must be positive" in results["empty batch"]["error"]


def test_flags_that_contradict_the_loaded_model_are_refused_as_by_a_run(results):
    assert "num_layers is 2 there but 4 here" in results["another model"]["error"]


@pytest.mark.parametrize(("flags", "cause"), MISTAKES.items(), ids=MISTAKES.values())
def test_a_mistake_is_named(results, flags, cause):
    assert cause in results[flags]["error"]


@pytest.mark.slow
def test_when_nothing_fits_it_finds_ranks_on_which_something_does():
    small = f"{JOB} --device h100,memory=0.15 --candidates 1"
    found = in_one_process(plan, "h100", {"text": small, "json": f"{small} --json"})
    assert layouts(found["json"]) == []
    assert "Nothing fits" in found["json"]["err"]
    ranks, flags = re.search(r"With --ranks (\d+) it would fit:\s+(.*)", found["text"]["out"]).groups()
    again = in_one_process(plan, "h100", {"": f"{small} --ranks {ranks} {flags} --only-this-layout"})
    assert again[""]["out"].endswith("It fits.\n")


@pytest.mark.slow
def test_the_longest_sequence_fits_and_a_quarter_more_does_not():
    job = f"{MODEL} --global-batch-size 1 --bf16 --device h100,memory=2,host_memory=6 --candidates 1 --json"
    (longest,) = layouts(in_one_process(plan, "h100", {"": f"{job} --longest"})[""])
    cases = {"same": f"{job} {longest['flags']} --only-this-layout"}
    cases["more"] = f"{job} --seq-length {longest['seq_length'] * 5 // 4}"
    found = in_one_process(plan, "h100", cases)
    assert layouts(found["same"])[0]["fits"]
    assert layouts(found["more"]) == []


@pytest.mark.slow
def test_the_longest_sequence_of_one_layout_comes_with_its_learned_positions_or_with_what_it_lacks():
    model = "--num-layers 2 --hidden-size 128 --num-attention-heads 4 --vocab-size 512 --global-batch-size 1"
    job = f"{model} --longest --only-this-layout"
    cases = {"fits": f"{job} --device h100,memory=0.1 --json", "never": f"{job} --device h100,memory=0.001"}
    found = in_one_process(plan, "h100", cases)
    (longest,) = layouts(found["fits"])
    run = parse_run(f"{model} {RUN} {longest['flags']}".split())
    assert run.model.max_position_embeddings == run.data.seq_length == longest["seq_length"]
    assert "More ranks do not make it fit" in found["never"]["out"]


def test_a_reader_that_leaves_early_causes_no_traceback():
    command = [sys.executable, "-m", "megatron", "plan", *JOB.split(), "--device", "h100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 141
