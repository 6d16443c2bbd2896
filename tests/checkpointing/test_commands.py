import runpy
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import megatron
from megatron.checkpointing import pickles
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf.reader import HuggingFaceCheckpoint
from megatron.cli import inspect
from megatron.errors import UsageError
from tests.checkpointing.sources import assert_identical, convert, hf_tensors, make_hf
from tests.checkpointing.test_megatron import GPT, GROUPED, assert_holds
from tests.checkpointing.upstream_format import write
from tests.parallel.test_memory import Resident

TOOLS = Path(__file__).parents[2] / "tools"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    make_hf(tmp_path / "in")
    return tmp_path / "in"


def test_an_output_that_holds_something_is_replaced_only_when_asked_and_only_if_it_is_a_checkpoint(source, tmp_path):
    output = convert(source, tmp_path / "out", "native")
    before = contents(output)
    with pytest.raises(UsageError, match="--overwrite"):
        convert(source, output, "hf")
    assert contents(output) == before
    convert(source, output, "hf", "--overwrite")
    assert {path.name for path in output.iterdir()} == {path.name for path in source.iterdir()}

    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/thesis.txt").write_text("years of work")
    with pytest.raises(UsageError, match="other than a checkpoint"):
        convert(source, tmp_path / "notes", "hf", "--overwrite")
    for folder in (source, tmp_path):
        with pytest.raises(UsageError, match="holds the input"):
            convert(source, folder, "hf", "--overwrite")


@pytest.mark.parametrize("to", ["native", "hf", "megatron"])
def test_an_interrupted_conversion_never_looks_whole_and_spares_the_old_output(to, source, tmp_path, monkeypatch):
    old = convert(source, tmp_path / "old", to)
    before, read = contents(old), HuggingFaceCheckpoint.read

    def interrupted(self, part):
        if part.name == "final_norm.weight":
            # What a kill at this moment would leave.
            assert [path.name for path in (tmp_path / "new").glob("*")] in ([], [".unfinished"])
            raise KeyboardInterrupt
        return read(self, part)

    monkeypatch.setattr(HuggingFaceCheckpoint, "read", interrupted)
    for output in (old, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            convert(source, output, to, "--overwrite")
    assert contents(old) == before
    assert not (tmp_path / "new").exists()


def test_what_a_killed_conversion_left_is_no_checkpoint_and_no_obstacle(source, tmp_path):
    convert(source, tmp_path / "out/.unfinished", "hf")
    with pytest.raises(UsageError, match="holds no checkpoint"):
        megatron.from_pretrained(tmp_path / "out")
    assert_identical(hf_tensors(convert(source, tmp_path / "out", "hf")), hf_tensors(source))


class InMemory(Resident):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # A view or a mapped file takes no memory of its own, and a meta tensor has none.
        is_meta = (kwargs or {}).get("device") == torch.device("meta")
        is_mapped = function.overloadpacket in (torch.ops.aten.from_file, torch.ops.aten.set_)
        self.is_parking = is_meta or is_mapped
        return super().__torch_dispatch__(function, types, args, kwargs)


@pytest.mark.parametrize("to", ["native", "hf", "megatron"])
def test_about_one_layer_is_in_memory_at_a_time(to, tmp_path, monkeypatch):
    peer = make_hf(tmp_path / "in", num_hidden_layers=12, intermediate_size=512)
    layer = sum(parameter.nbytes for parameter in peer.model.layers[0].parameters())
    monkeypatch.setattr("megatron.checkpointing.source.SMALLEST_FILE", 0)
    middle = convert(tmp_path / "in", tmp_path / "middle", "megatron", "--target-tp 2")
    with InMemory() as watch:
        convert(middle, tmp_path / "out", to)
    assert layer / 4 < watch.peak < 2.5 * layer


def test_dtype_casts_and_never_overflows_silently(source, tmp_path):
    halved = hf_tensors(convert(source, tmp_path / "out", "hf", "--dtype bf16"))
    assert_identical(halved, {key: tensor.bfloat16() for key, tensor in hf_tensors(source).items()})
    peer = make_hf(source)
    peer.model.norm.weight.data[0] = 1e6
    peer.save_pretrained(source)
    with pytest.raises(UsageError, match=r"final_norm\.weight has values too large"):
        convert(source, tmp_path / "half", "hf", "--dtype fp16")


@pytest.mark.parametrize(
    ("flags", "message"), [("--target-tp 2", "need --to megatron"), ("--qkv-layout interleaved", "QKV layout")]
)
def test_an_option_that_would_do_nothing_is_refused(flags, message, source, tmp_path):
    with pytest.raises(UsageError, match=message):
        convert(source, tmp_path / "out", "native", flags)


def test_inspect_describes_every_format_and_finds_damage(source, tmp_path, capsys):
    native, upstream = (convert(source, tmp_path / to, to) for to in ("native", "megatron"))
    count = sum(tensor.numel() for tensor in hf_tensors(source).values())
    for folder, name in ((source, "Hugging Face (llama)"), (native, "native (format 1"), (upstream, "(plain, TP 1")):
        capsys.readouterr()
        inspect.main([str(folder), "--tensors"])
        output = " ".join(capsys.readouterr().out.split())
        assert name in output
        assert f"parameters {count:,}" in output
        assert "layers.1.attention.key.weight [16, 32]" in output
    (victim,) = native.glob("*/*.safetensors")
    victim.write_bytes(victim.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(UsageError, match="does not match its checksum"):
        inspect.main([str(native)])


@pytest.fixture
def tool(monkeypatch):
    def run(name, flags):
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        runpy.run_path(str(TOOLS / f"{name}.py"), run_name="__main__")

    return run


def test_hf2megads_takes_the_training_flags_and_goes_both_ways(tool, source, tmp_path, monkeypatch):
    flags = """--num-layers 2 --hidden-size 32 --seq-length 16 --micro-batch-size 2 --lr 1e-2 --swiglu --deepspeed
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --local_rank=0 --load-mode safetensor"""
    tool("hf2megads_weight_converter", f"{flags} --hf-ckpt-dir {source} --hf-ckpt-num-shards 1 --save {tmp_path}/a")
    assert "TP 2, PP 2" in open_checkpoint(tmp_path / "a").format
    tool("hf2megads_weight_converter", f"{flags} --to-hf-ckpt --load {tmp_path}/a --save {tmp_path}/b")
    assert_identical(hf_tensors(tmp_path / "b/release"), hf_tensors(source))
    with pytest.raises(SystemExit, match="--hidden-size 64 contradicts"):
        tool("hf2megads_weight_converter", f"--hidden-size 64 --hf-ckpt-dir {source} --save {tmp_path}/c")
    monkeypatch.setenv("RANK", "1")
    tool("hf2megads_weight_converter", f"--hf-ckpt-dir {source} --save {tmp_path}/c")
    assert not (tmp_path / "c").exists()


def test_the_other_tools_take_their_usual_arguments(tool, tmp_path, capsys):
    folder = write(tmp_path / "in", GROUPED, "pipeline", tp=2, pp=2)
    files = f"--input_folder {folder} --output_folder {tmp_path}"
    tool("convert_checkpoint/deepspeed_to_megatron", f"{files}/a --target_tp 4")
    tool("convert_checkpoint/deepspeed_to_transformers", f"{files}/b")
    tool(
        "checkpoint_util",
        f"--model-type GPT --load-dir {tmp_path}/a --save-dir {tmp_path}/c --target-pipeline-parallel-size 2",
    )
    for name, described in (("a", "TP 4, PP 1, iteration 4"), ("b", "llama"), ("c", "TP 4, PP 2, iteration 4")):
        assert described in open_checkpoint(tmp_path / name).format
        assert_holds(open_checkpoint(tmp_path / name), GROUPED)
    tool("convert_checkpoint/inspect_checkpoint", f"{folder}/layer_01-model_00-model_states.pt")
    assert "word_embeddings.weight: torch.float32 [64, 32]" in capsys.readouterr().out


def test_hf2megads_follows_the_layout_the_padding_and_the_tag(tool, source, tmp_path):
    flags = "--tensor-model-parallel-size 2 --make-vocab-size-divisible-by 16 --qkv-layout concatenated"
    tool("hf2megads_weight_converter", f"{flags} --hf-ckpt-dir {source} --save {tmp_path}/a")
    state = pickles.load(tmp_path / "a/release/mp_rank_00/model_optim_rng.pt")
    assert state["model"]["language_model"]["embedding"]["word_embeddings"]["weight"].shape == (64, 32)
    assert (state["args"].qkv_layout, state["args"].make_vocab_size_divisible_by) == ("concatenated", 16)

    write(tmp_path / "run", GROUPED, "engine", "concatenated").rename(tmp_path / "run/best")
    write(tmp_path / "run", GPT, "engine")
    flags = f"--to-hf-ckpt --load {tmp_path}/run --load-tag best --qkv-layout concatenated --save {tmp_path}/b"
    tool("hf2megads_weight_converter", flags)
    assert_holds(open_checkpoint(tmp_path / "b/release"), GROUPED)


@pytest.mark.parametrize(
    "flag",
    [
        "--rotary-position-embeddings-theta 5.0",
        "--layernorm-epsilon 0.1",
        "--normalization layernorm",
        "--num-attention-heads 3",
        "--encoder-num-layers 3",
        "--squared-relu",
    ],
)
def test_hf2megads_names_the_flag_that_describes_another_model(flag, tool, source, tmp_path):
    with pytest.raises(SystemExit, match=f"error: {flag} contradicts"):
        tool("hf2megads_weight_converter", f"{flag} --swiglu --hf-ckpt-dir {source} --save {tmp_path}/out")


def test_checkpoint_util_keeps_the_layout_that_the_input_is_said_to_have(tool, tmp_path):
    write(tmp_path / "in", GPT, is_new=True, vocab_size=500)
    flags = "--model-type GPT --input-qkv-layout interleaved --true-vocab-size 101"
    tool("checkpoint_util", f"{flags} --load-dir {tmp_path}/in --save-dir {tmp_path}/out")
    assert open_checkpoint(tmp_path / "out").target.qkv_layout == "interleaved"
    assert_holds(open_checkpoint(tmp_path / "out"), GPT)


@pytest.mark.parametrize("old", ["native", "hf", "megatron"])
def test_overwrite_removes_only_what_the_checkpoint_owns(old, source, tmp_path):
    output = convert(source, tmp_path / "out", old)
    others = [output / name for name in (".git/HEAD", "README.md", "train.py", "logs/latest")]
    others += [output / "config.json", output / "vocab.json"] * (old != "hf")
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    if old != "hf":
        with pytest.raises(UsageError, match=r"holds config\.json, vocab\.json, which is no part"):
            convert(source, output, "hf", "--overwrite")
    convert(source, output, "megatron", "--overwrite")
    new = {output / "latest_checkpointed_iteration.txt", *contents(output / "release")}
    assert set(contents(output)) == {*others, *new}
    assert "Megatron" in open_checkpoint(output).format


@pytest.mark.parametrize("name", ["config.json", "latest", "manifest.json", "release/notes", "model.safetensors"])
def test_a_familiar_name_does_not_make_a_folder_a_checkpoint(name, source, tmp_path):
    path = tmp_path / "project" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"lr": 1}')
    with pytest.raises(UsageError, match="other than a checkpoint"):
        convert(source, tmp_path / "project", "native", "--overwrite")
    assert path.exists()


@pytest.mark.parametrize("kind", ["megatron", "hf"])
def test_zeroed_bytes_in_a_pickled_shard_are_found(kind, tmp_path):
    folder = tmp_path / "in"
    if kind == "hf":
        torch.save(make_hf(folder).state_dict(), victim := folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    else:
        victim = write(folder, GPT, tp=2) / "mp_rank_01/model_optim_rng.pt"
    with zipfile.ZipFile(victim) as archive, victim.open("r+b") as file:
        tensors = [member for member in archive.infolist() if "/data/" in member.filename]
        file.seek(max(tensors, key=lambda member: member.file_size).header_offset + 300)
        file.write(bytes(100))
    for command in (
        lambda: inspect.main([str(folder)]),
        lambda: inspect.main([str(victim)]),
        lambda: convert(folder, tmp_path / "out", "native"),
        lambda: megatron.from_pretrained(folder),
    ):
        with pytest.raises(UsageError, match=f"{victim} is truncated or damaged"):
            command()


@pytest.mark.parametrize(
    ("to", "pattern"), [("native", "*.safetensors"), ("hf", "*.safetensors"), ("megatron", "*.pt"), ("hf", "*.model")]
)
def test_a_git_lfs_pointer_is_recognised(to, pattern, source, tmp_path):
    (source / "tokenizer.model").write_text("pieces")
    (victim,) = convert(source, tmp_path / "clone", to).rglob(pattern)
    victim.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n")
    with pytest.raises(UsageError, match=f"{victim} is a Git LFS pointer.*git lfs pull"):
        convert(tmp_path / "clone", tmp_path / "out", "hf")


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(UsageError, match="typo does not exist"):
        open_checkpoint(tmp_path / "typo")
