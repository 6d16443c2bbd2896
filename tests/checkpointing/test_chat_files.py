"""A chat model's template and generation config reach transformers, whatever formats the model has been through."""

import json
from dataclasses import asdict

import pytest
import torch
import transformers

from megatron.checkpointing import hf_files, native
from megatron.checkpointing.chat_files import with_chat_template
from megatron.checkpointing.formats import open_checkpoint
from megatron.errors import UsageError
from megatron.parallel.group import Group
from tests.checkpointing.sources import convert, edit_json, load_hf, make_hf, make_tokenizer

EOS, CLOSER = 2, 4
OLD = (
    "{% for turn in messages %}w3{{ turn.role }}\n{{ turn.content }}w2{% endfor %}{# été #}"
    "{% if add_generation_prompt %}w3assistant\n{% endif %}"
)
NEW = OLD.replace("w2", "w4")
PLACES = ["nowhere", "config", "list in the config", "jinja", "several files", "everywhere"]


def chat_model(folder, place):
    make_hf(folder, eos_token_id=EOS)
    make_tokenizer(folder, extra_special_tokens=["w3", "w4"])
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6)
    if place in ("config", "everywhere"):
        edit_json(folder / "tokenizer_config.json", chat_template=OLD)
    if place == "list in the config":
        named = [{"name": name, "template": OLD} for name in ("default", "tool_use")]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    if place in ("jinja", "several files", "everywhere"):
        hf_files.write(folder, {"chat_template.jinja": OLD.encode()})
    if place in ("several files", "everywhere"):
        hf_files.write(folder, {"additional_chat_templates/tool_use.jinja": OLD.encode()})
    if place == "everywhere":
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": OLD}))
    return folder


def saved_files(folder, template=None):
    """The files of a run that starts from `folder`, before and after they are given the run's template."""
    start, tokenizer = open_checkpoint(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template or tokenizer.chat_template
    files = hf_files.for_run(start, start.tokenizer)
    return files, with_chat_template(files, tokenizer)


def save_run(start, folder, files):
    source = open_checkpoint(start)
    tensors = [("weights", part, source.read(part)) for part in native.logical_tensors(source.config).values()]
    native.save(folder, 1, source.config, tensors, {"tokenizer": asdict(source.tokenizer)}, Group(), files)
    return folder


@pytest.mark.parametrize("place", PLACES[1:])
def test_files_that_are_right_pass_through_a_run_and_every_format_unchanged(place, tmp_path):
    start = chat_model(tmp_path / "start", place)
    before, after = saved_files(start)
    assert after == before
    folder = save_run(start, tmp_path / "run", after)
    for to in ("megatron", "native", "hf"):
        folder = convert(folder, tmp_path / to, to)
    for name in set(before) - {"config.json"}:
        assert (folder / name).read_bytes() == (start / name).read_bytes()
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (folder, start))
    assert ours.chat_template == theirs.chat_template is not None


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("template", [NEW, {"default": NEW, "rag": NEW + "{# another #}"}], ids=["one", "two"])
def test_another_template_replaces_every_copy_of_the_old_one(place, template, tmp_path):
    start = chat_model(tmp_path / "start", place)
    before, after = saved_files(start, template)
    export = convert(save_run(start, tmp_path / "run", after), tmp_path / "export", "hf")
    assert transformers.AutoTokenizer.from_pretrained(export).chat_template == template
    assert not [path for path in export.rglob("*.*") if b"}}w2{%" in path.read_bytes()]
    assert after["tokenizer.json"] == before["tokenizer.json"]
    assert saved_files(export)[0] == saved_files(export)[1]


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_transformers_stops_at_the_token_that_closes_a_reply(has_generation_config, tmp_path):
    start = chat_model(tmp_path / "start", "jinja")
    if not has_generation_config:
        (start / "generation_config.json").unlink()
        edit_json(start / "config.json", do_sample=True, temperature=0.6)
    run = save_run(start, tmp_path / "run", saved_files(start, NEW)[1])
    model = load_hf(convert(run, tmp_path / "export", "hf"))
    assert model.generation_config.temperature == 0.6
    for ending in (CLOSER, EOS):
        ids = model.generate(torch.tensor([[3, 7]]), max_new_tokens=5, sequence_bias=[[[ending], 1e4]])
        assert ids.tolist() == [[3, 7, ending]]


def test_a_broken_generation_config_is_named(tmp_path):
    start = chat_model(tmp_path, "jinja")
    (start / "generation_config.json").write_text("{")
    with pytest.raises(UsageError, match=r"generation_config\.json"):
        saved_files(start)
