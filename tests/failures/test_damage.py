"""A damaged checkpoint is named, and never taken for a missing one."""

import json
import random
import shutil

import pytest
import torch

import megatron
from megatron.checkpointing import folders, native
from megatron.checkpointing.checksums import sealed
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice
from tests.training.runs import ADAM, MODELS, latest, pretrain, refusal

GPT = f"{MODELS['gpt']} {ADAM}"


@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped"])
def test_a_damaged_file_is_named_on_every_rank(damage, saved, corpus):
    victim = sorted(latest(saved).glob("exp_avg_sq-*"))[-1]
    data = victim.read_bytes()
    victim.unlink()
    if damage != "missing":
        victim.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    assert str(victim) in refusal(2, corpus, GPT, f"--load {saved}")


def test_one_wrong_bit_in_any_file_is_caught(saved, tmp_path):
    source, rng = native.NativeCheckpoint.find(saved), random.Random(0)
    tensors = [(kind, part, source.reader(kind)(part)) for kind in source.tensors for part in whole_tensors(source)]
    folder = native.save(tmp_path / "new", 2, source.config, tensors, {}, Group(), {"tokenizer.json": b'{"a": 1}'})
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert len(paths) == 5
    for path in paths:
        whole = path.read_bytes()
        places = rng.choices(range(len(whole)), k=60 if path.name == native.MANIFEST else 3)
        # 1E-05 is the same number.
        for place, bit in [*((place, rng.randrange(8)) for place in places), (max(0, whole.find(b"e-05")), 5)]:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            with pytest.raises(UsageError, match=path.name):
                native.NativeCheckpoint(folder).verify(source.tensors, Group())
        path.write_bytes(whole)


def test_a_wrong_bit_in_the_version_is_not_taken_for_a_later_format(saved):
    path = latest(saved) / native.MANIFEST
    path.write_bytes(path.read_bytes().replace(b'"format_version": 1', b'"format_version": 9'))
    with pytest.raises(UsageError, match="does not match its checksum"):
        megatron.from_pretrained(saved)


def whole_tensors(source):
    return native.logical_tensors(source.config).values()


def words_slices(manifest):
    return manifest["tensors"]["weights"]["word_embeddings.weight"]["slices"]


def claim_words(manifest, size=2**40):
    manifest["model"]["vocab_size"] = size
    for entries in manifest["tensors"].values():
        entry = entries["word_embeddings.weight"]
        entry["shape"][0] = entry["slices"][-1]["stop"] = size


def claim_words_and_bytes(manifest):
    claim_words(manifest)
    for record in manifest["files"].values():
        record["bytes"] = 2**50


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format 99 .* upgrade"),
        (lambda manifest: manifest.pop("tensors"), "lacks 'tensors'"),
        (lambda manifest: words_slices(manifest).pop(), "whole tensor"),
        (lambda manifest: manifest["tensors"]["weights"].pop("final_norm.bias"), "no final_norm.bias"),
        (lambda manifest: manifest["files"].update({"../other.safetensors": {}}), "outside"),
        (lambda manifest: manifest["companions"].update({"/elsewhere/vocab.json": {}}), "outside"),
        (lambda manifest: words_slices(manifest)[0].update(file="../x"), "none of the folder's files"),
        (lambda manifest: manifest["model"].update(num_layers=10**9), "claims 1000000000 layers"),
        (lambda manifest: manifest["model"].update(num_attention_heads=10**9), "1000000000 heads"),
        (lambda manifest: manifest["model"].update(hidden_size=2**30), "of shape"),
        (claim_words, r"claims \d+ values"),
        (claim_words_and_bytes, r"has \d+ bytes, not 1125899906842624"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused_even_with_a_right_checksum(edit, message, saved, corpus):
    path = latest(saved) / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"]
    edit(manifest)
    path.write_bytes(sealed(manifest))
    with pytest.raises(UsageError, match=message):
        megatron.from_pretrained(saved)
    if edit is claim_words_and_bytes:
        assert "bytes, not" in refusal(1, corpus, GPT, f"--load {saved}")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / folders.TRACKER).unlink(), "--load-tag"),
        (lambda root: (root / folders.TRACKER).write_text(""), folders.TRACKER),
        (lambda root: shutil.rmtree(latest(root)), "iter_0000002 does not exist"),
        (lambda root: (latest(root) / native.MANIFEST).unlink(), "has no manifest.json"),
    ],
)
def test_a_damaged_folder_does_not_start_afresh(damage, message, saved, corpus):
    damage(saved)
    assert message in refusal(1, corpus, GPT, f"--load {saved} --save {saved}")


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_run_goes_on_from_the_save_before_a_damaged_one(is_removed, saved, corpus):
    flags = GPT, f"--load {saved} --save {saved} --load-tag iter_0000001"
    if is_removed:
        shutil.rmtree(latest(saved))
    else:
        (latest(saved) / native.MANIFEST).write_text("")
        assert f"write 1 in {saved / folders.TRACKER}" in refusal(1, corpus, *flags)
        (saved / folders.TRACKER).write_text("1\n")
    assert pretrain(1, corpus, *flags).column("iteration").tolist() == [2, 3]


def test_a_save_whose_files_vanish_is_not_published(saved, monkeypatch):
    config, close = megatron.from_pretrained(saved).config, native._Writer.close
    monkeypatch.setattr(native._Writer, "close", lambda writer: (close(writer), shutil.rmtree(writer.folder)))
    with pytest.raises(UsageError, match="has vanished"):
        native.save(
            saved, 3, config, [("weights", Slice.whole("a", 2), torch.ones(2))], {}, Group(), {"a": b""}, keep=1
        )
    assert latest(saved).name == "iter_0000002"


@pytest.mark.parametrize("inside", [None, ".", folders.DRAFT])
def test_an_absent_or_empty_folder_starts_afresh_and_says_so(inside, corpus, tmp_path):
    if inside:
        (tmp_path / "run" / inside).mkdir(parents=True)
    result = pretrain(1, corpus, GPT, f"--load {tmp_path}/run --exit-interval 1")
    assert "holds no checkpoint yet; starting from random weights" in result.output
    assert result.column("iteration").tolist() == [1]


def test_saving_an_iteration_again_keeps_the_earlier_folder_and_is_safe_between_the_renames(saved, monkeypatch):
    config, rename = megatron.from_pretrained(saved).config, type(saved).rename
    tensors = [("weights", Slice.whole(name, 2), torch.ones(2)) for name in "ab"]

    def rename_and_die(path, target):
        rename(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(saved), "rename", rename_and_die)
        native.save(saved, 2, config, tensors, {}, Group())
    assert native.NativeCheckpoint.find(saved).folder.name == "iter_0000002.replaced1"
    native.save(saved, 2, config, tensors, {}, Group(), file_bytes=1)
    assert len(list(latest(saved).glob("*.safetensors"))) == 2
    assert megatron.from_pretrained(saved / "iter_0000002.replaced1").config == config
