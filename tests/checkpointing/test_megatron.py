import io
import re
import warnings
from contextlib import redirect_stderr
from dataclasses import replace

import pytest
import torch

import megatron
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.source import logical_tensors
from megatron.config.arguments import model_config, parse_args
from megatron.errors import UsageError
from megatron.parallel import Mesh
from tests import reference
from tests.checkpointing import upstream_format
from tests.checkpointing.sources import IDS, assert_identical, convert, hf_tensors, make_hf, make_tokenizer
from tests.checkpointing.test_huggingface import save_native
from tests.checkpointing.upstream_format import write
from tests.models import GPT, LLAMA, assert_matches
from tests.ranks import on_ranks

GPT = replace(GPT, num_layers=4, ffn_hidden_size=48)
GROUPED = replace(LLAMA, num_layers=4, num_attention_heads=8, num_key_value_heads=4, ffn_hidden_size=48)
ROTARY = replace(GROUPED, num_key_value_heads=8)


def assert_holds(source, config):
    expected = reference.random_weights(config)
    assert source.config.architecture == config.architecture
    assert_identical({name: source.read(part) for name, part in logical_tensors(config).items()}, expected)
    for name, part in logical_tensors(config).items():
        middle = replace(part, span=part.span[3:-5])
        assert torch.equal(source.read(middle), expected[name].narrow(part.dim, 3, len(middle.span)))


def as_fpdt(key):
    return key.replace("query_key_value.", "qkv_linear_").replace("attention.dense.", "attention.qkv_dense_")


def as_old(key):
    return key.replace("self_attention.", "attention.")


CASES = {
    "interleaved": (GPT, {"tp": 2}),
    "concatenated": (GPT, {"tp": 2, "layout": "concatenated", "is_new": True}),
    "version 0": (GPT, {"tp": 2, "layout": "concatenated", "version": None, "rename": as_old}),
    "version 1": (GPT, {"tp": 2, "layout": "by-channel", "version": 1.0, "rename": as_old}),
    "separate queries": (GROUPED, {"tp": 2, "layout": "separate"}),
    "grouped heads with new args": (GROUPED, {"tp": 2, "is_new": True}),
    "fpdt": (
        replace(GPT, num_key_value_heads=2),
        {"layout": "concatenated", "rename": as_fpdt, "is_new": True, "ds_sequence_parallel_fpdt": True},
    ),
    "zero-centred norms": (replace(GPT, apply_layernorm_1p=True), {"apply_layernorm_1p": True}),
    "split positions": (GPT, {"tp": 2, "sequence_parallel": True}),
    "stages, tied": (GPT, {"tp": 2, "pp": 2}),
    "virtual stages": (GROUPED, {"tp": 4, "pp": 2, "virtual": 2}),
    "engine": (GROUPED, {"kind": "engine", "tp": 2}),
    "pipeline, tied": (GPT, {"kind": "pipeline", "pp": 2}),
    "pipeline, untied": (GROUPED, {"kind": "pipeline", "tp": 2, "pp": 2}),
    "old pipeline": (GPT, {"kind": "old pipeline", "tp": 2, "pp": 2, "rename": as_old}),
}


@pytest.mark.parametrize(("config", "options"), CASES.values(), ids=CASES)
def test_every_folder_layout_and_naming_gives_the_logical_tensors(config, options, tmp_path):
    folder = write(tmp_path, config, **options)
    for path in (tmp_path, folder):
        source = open_checkpoint(path)
        assert_holds(source, config)
        assert source.notes[0].startswith(f"QKV layout: {options.get('layout', 'interleaved')}, because")


def save_with_zero_3(folder, config):
    import deepspeed

    from megatron.training import zero

    def module(node):
        result = torch.nn.Module()
        for key, child in node.items():
            parent, (*path, name) = result, key.split(".")
            for step in path:
                parent.add_module(step, getattr(parent, step, torch.nn.Module()))
                parent = getattr(parent, step)
            setattr(parent, name, torch.nn.Parameter(child) if isinstance(child, torch.Tensor) else module(child))
        return result

    mesh = Mesh(tp=2)
    model = module(upstream_format.nested(*upstream_format.rank_weights(config, 2, mesh.tp_rank, "interleaved")))
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    options = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "sub_group_size": 5000}}
    zero.connect()
    deepspeed.zero.Init(model, mesh.dp_group.handle, config_dict_or_path=options, mpu=zero.mpu(mesh))
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), mpu=zero.mpu(mesh), config=options
    )
    state = {"args": upstream_format.saved_args(config, tp=2), "checkpoint_version": 3.0, "iteration": 4}
    engine.save_checkpoint(folder, client_state=state)
    engine.destroy()


def test_a_zero_3_folder_is_put_together_from_the_optimizers_partitions(tmp_path):
    config = replace(GPT, hidden_size=33, ffn_hidden_size=46)
    on_ranks(4, save_with_zero_3, tmp_path, config)
    assert_holds(open_checkpoint(tmp_path), config)
    (victim,) = tmp_path.glob("*/zero_pp_rank_1_mp_rank_01_optim_states.pt")
    victim.unlink()
    with pytest.raises(UsageError, match=f"{victim.name} is missing"):
        open_checkpoint(tmp_path)


def test_the_layout_is_printed_and_can_be_overridden(tmp_path, capsys):
    write(tmp_path / "in", GPT, is_new=True)  # an old checkpoint that a new release saved again
    convert(tmp_path / "in", tmp_path / "guessed", "native")
    assert "QKV layout: concatenated, because its args are from December 2024" in capsys.readouterr().out
    assert_holds(open_checkpoint(convert(tmp_path / "in", tmp_path / "out", "native", "--qkv-layout interleaved")), GPT)
    assert "QKV layout: interleaved, as you asked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        ({"is_new": True}, "cosine of each angle"),
        ({"is_new": True, "ds_sequence_parallel_size": 2}, "applied no rotary"),
        ({"is_new": True, "ds_sequence_parallel_size": 2, "use_flash_attn": True}, None),
        ({}, None),
    ],
)
def test_a_run_under_the_faulty_rotary_warns(args, fault, tmp_path):
    write(tmp_path, ROTARY, **args)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        open_checkpoint(tmp_path)
    assert [fault in str(warning.message) for warning in caught] == [True] * bool(fault)


def test_without_its_tokenizer_the_padding_is_kept_and_that_is_said(tmp_path):
    write(tmp_path, GPT, tokenizer_type="GPT2BPETokenizer", vocab_file="gone.json", merge_file="gone.txt")
    source = open_checkpoint(tmp_path)
    assert source.config.vocab_size == 128
    assert "--true-vocab-size" in source.notes[-1]
    assert_holds(open_checkpoint(tmp_path, true_vocab_size=101), GPT)


@pytest.mark.parametrize(
    "args",
    [{"num_experts_switch": 8}, {"apply_layernorm_1p": True, "normalization": "rmsnorm"}, {"squared_relu": True}],
)
def test_another_kind_of_model_is_refused_by_name(args, tmp_path):
    write(tmp_path, GPT, **args)
    with pytest.raises(UsageError, match=next(iter(args))):
        open_checkpoint(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_outside_the_allow_list_is_refused_and_not_run(tmp_path):
    write(tmp_path, GPT, extra=Trap(tmp_path / "ran"))
    with pytest.raises(UsageError, match=r"model_optim_rng\.pt holds _?io\.open"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("plain", "mp_rank_00_000/model_optim_rng.pt"),
        ("plain", "mp_rank_01_001/model_optim_rng.pt"),
        ("engine", "mp_rank_01_model_states.pt"),
        ("pipeline", "layer_03-model_01-model_states.pt"),
        ("pipeline", "layer_03-model_0?-model_states.pt"),
        ("pipeline", "layer_07-model_0?-model_states.pt"),
    ],
)
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_shard_is_named(kind, name, damage, tmp_path):
    victims = sorted(write(tmp_path, GROUPED, kind, tp=2, pp=1 if kind == "engine" else 2).glob(name))
    for victim in victims:
        victim.write_bytes(victim.read_bytes()[:-100])
        if damage == "missing":
            victim.unlink()
    with pytest.raises(UsageError, match=f"{victims[0]} is {damage}"):
        open_checkpoint(tmp_path)


def flattened(node, route=""):
    if isinstance(node, torch.Tensor):
        return {route: node}
    return {key: t for name, child in node.items() for key, t in flattened(child, f"{route}/{name}").items()}


@pytest.mark.parametrize("layout", ["interleaved", "concatenated"])
@pytest.mark.parametrize("config", [GPT, GROUPED], ids=["gpt", "llama"])
def test_an_export_is_what_upstream_would_have_written(config, layout, tmp_path):
    config = replace(config, make_vocab_size_divisible_by=64)
    flags = f"--target-tp 2 --target-pp 2 --qkv-layout {layout}"
    output = convert(save_native(tmp_path / "in", config), tmp_path / "out", "megatron", flags)
    expected = write(tmp_path / "expected", config, layout=layout, tp=2, pp=2)
    assert (output / "latest_checkpointed_iteration.txt").read_text() == "release"
    for path in expected.glob("*/*.pt"):
        ours, theirs = (
            torch.load(f / path.relative_to(expected), weights_only=False) for f in (output / "release", expected)
        )
        assert_identical(flattened(ours["model"]), flattened(theirs["model"]))
        assert (ours["args"].padded_vocab_size, ours["args"].tensor_model_parallel_size) == (128, 2)
        assert hasattr(ours["args"], "ds_sequence_parallel_fpdt") == (layout == "concatenated")
    assert_holds(open_checkpoint(output), config)


@pytest.mark.parametrize(("loader", "pp"), [("engine", 1), ("pipeline", 2)])
@pytest.mark.parametrize("config", [GPT, GROUPED], ids=["gpt", "llama"])
def test_an_export_for_deepspeed_is_what_it_would_have_written(config, loader, pp, tmp_path, capsys):
    config = replace(config, make_vocab_size_divisible_by=64)
    flags = f"--target-loader {loader} --target-tp 2 --target-pp {pp} --qkv-layout interleaved"
    output = convert(save_native(tmp_path / "in", config), tmp_path / "out", "megatron", flags)
    said = capsys.readouterr().out
    assert f"load it with --deepspeed {'--no-pipeline-parallel ' * (pp == 1)}--finetune" in said
    assert ("cannot load it under ZeRO-3" in said) == (loader == "engine")
    folder, expected = (
        output / (output / "latest").read_text(),
        write(tmp_path / "expected", config, loader, tp=2, pp=pp),
    )
    assert {path.name for path in folder.glob("*.pt")} == {path.name for path in expected.iterdir()}
    for path in expected.iterdir():
        ours, theirs = (torch.load(each / path.name, weights_only=False) for each in (folder, expected))
        if path.name.startswith("mp_rank"):  # DeepSpeed reads these even when it loads only the weights
            assert (ours["mp_world_size"], ours["dp_world_size"], ours["iteration"]) == (2 * pp, 1, 0)
            assert (ours["module"] is None) == (loader == "pipeline")
            ours, theirs = ours["module"] or {}, theirs["module"] or {}
        assert_identical(flattened(ours), flattened(theirs))
    assert_holds(open_checkpoint(output), config)


def test_the_padding_of_an_export_is_no_likelier_than_the_average_word(tmp_path):
    peer = make_hf(tmp_path / "in", "gpt2")
    with torch.no_grad():  # logits far below zero, as the published GPT-2 has
        peer.transformer.wte.weight[:, 0] += 4
        peer.transformer.ln_f.bias[0] -= 25
    peer.save_pretrained(tmp_path / "in")
    logits = peer(IDS).logits
    assert logits.max() < -30
    output = convert(tmp_path / "in", tmp_path / "out", "megatron", "--target-tp 2 --make-vocab-size-divisible-by 128")
    padded = convert(output, tmp_path / "padded", "native", "--true-vocab-size 256")
    probabilities, words = megatron.from_pretrained(padded)(IDS)[0].softmax(-1), logits.shape[-1]
    assert probabilities[..., words:].sum(-1).max() <= (256 - words) / 256


def test_an_export_says_which_flags_load_it(tmp_path, capsys):
    config = replace(GROUPED, rope_theta=5e5, layernorm_epsilon=1e-6)
    convert(save_native(tmp_path / "in", config), tmp_path / "out", "megatron", "--target-pp 2")
    said = capsys.readouterr().out
    flags = re.search("load it with (.*)", said)[1]
    assert "-theta 500000 " in flags and "would start from random weights" in said
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in said
    args = parse_args(flags.split(), world_size=2)
    assert (args.finetune, args.deepspeed, args.pipeline_model_parallel_size) == (True, False, 2)
    assert model_config(args, config.vocab_size).architecture == config.architecture


@pytest.mark.parametrize(
    ("to", "flags", "message"),
    [
        ("megatron", "--target-loader engine --target-pp 2", "one pipeline stage"),
        ("megatron", "--target-loader pipeline", "ignores apply_layernorm_1p"),
        ("native", "--target-loader plain", "need --to megatron"),
    ],
)
def test_a_loader_that_cannot_take_the_export_is_refused(to, flags, message, tmp_path):
    source = save_native(tmp_path / "in", replace(GPT, apply_layernorm_1p=True))
    with pytest.raises(UsageError, match=message):
        convert(source, tmp_path / "out", to, flags)


def test_a_llama_goes_to_two_stages_of_two_ranks_and_back_without_its_padding(tmp_path):
    peer = make_hf(tmp_path / "in")
    middle = convert(tmp_path / "in", tmp_path / "middle", "megatron", "--target-tp 2 --target-pp 2")
    assert_matches(megatron.from_pretrained(middle)(IDS)[0], peer(IDS).logits)
    assert_identical(hf_tensors(convert(middle, tmp_path / "out", "hf")), hf_tensors(tmp_path / "in"))


@pytest.mark.parametrize(
    ("variant", "flags", "message"),
    [
        ("mistral", "", "no option for this model's windows"),
        ("qwen2", "", "qkv_bias"),
        ("llama3", "", "rope_scaling llama3"),
        ("llama", "--target-tp 4", "num_key_value_heads 2 over 4"),
        ("llama", "--target-pp 3", "divide the 2 layers"),
    ],
)
def test_what_upstream_cannot_run_is_not_exported(variant, flags, message, tmp_path):
    make_hf(tmp_path / "in", variant)
    with pytest.raises(UsageError, match=message):
        convert(tmp_path / "in", tmp_path / "out", "megatron", flags)


@pytest.mark.parametrize("to", ["native", "megatron"])
def test_the_faulty_rotary_is_remembered_by_a_conversion(to, tmp_path):
    write(tmp_path / "in", ROTARY, is_new=True)
    with pytest.warns(UserWarning, match="faulty rotary"):
        convert(tmp_path / "in", tmp_path / "out", to)
    with pytest.warns(UserWarning, match="cosine of each angle"):
        open_checkpoint(tmp_path / "out")


@pytest.mark.parametrize(
    ("words", "given", "size", "note"),
    [
        (120, None, 120, "is used: it has 120 words"),
        (40, None, 128, "would not pad to 128 rows"),
        (500, None, 128, "more than the model's 128"),
        (120, 120, 120, "is used"),
        (120, 115, 115, "more than the model's 115"),
        (40, 120, 120, "would not pad"),
    ],
)
def test_the_tokenizer_at_the_saved_path_is_used_only_if_it_fits(
    words, given, size, note, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    make_tokenizer(tmp_path / "words", words)
    config = replace(GPT, kv_channels=4, make_vocab_size_divisible_by=16)
    write(tmp_path / "in", config, tokenizer_type="HFTokenizer", tokenizer_model="words")
    output = convert("in", tmp_path / "out", "hf", f"--true-vocab-size {given}" if given else "")
    assert re.search(f"tokenizer at {tmp_path}/words .*{note}", capsys.readouterr().out)
    assert open_checkpoint(output).config.vocab_size == size
    assert (output / "tokenizer.json").exists() == ("is used" in note)


def test_a_true_vocabulary_of_zero_is_refused(tmp_path):
    write(tmp_path / "run", GPT)
    make_hf(tmp_path / "hf")
    for name, message in (("run", "cannot be 0 words"), ("hf", "applies to Megatron-DeepSpeed's")):
        with pytest.raises(UsageError, match=message):
            open_checkpoint(tmp_path / name, true_vocab_size=0)


def test_a_deepspeed_root_needs_no_latest_file_but_a_wrong_one_is_named(tmp_path):
    folder = write(tmp_path, GPT, "engine")
    (tmp_path / "config.json").write_text('{"train_batch_size": 4}')
    for tag in ("", "global_step9"):
        (tmp_path / "latest").write_text(tag)
        with pytest.raises(UsageError, match=f"latest holds '{tag}'.* global_step4"):
            open_checkpoint(tmp_path)
    (tmp_path / "latest").unlink()
    assert open_checkpoint(tmp_path).folder == folder


def loading_output(folder):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with redirect_stderr(Terminal()) as stderr:
        megatron.from_pretrained(folder, mesh=Mesh(tp=2))
    return stderr.getvalue()


def test_from_pretrained_shows_notes_and_progress_on_the_first_rank_only(tmp_path):
    write(tmp_path, GPT)
    first, second = on_ranks(2, loading_output, tmp_path)
    assert "QKV layout: interleaved, because" in first
    assert "loading: 100%" in first
    assert second == ""
