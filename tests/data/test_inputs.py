"""Corpora as people have them."""

import bz2
import gzip
import json
import lzma
import resource
from pathlib import Path

import pytest
import tokenizers
import transformers

from megatron.config.run import DataConfig
from megatron.data.loader import build_datasets
from megatron.errors import UsageError
from tests.data import files
from tests.data.test_preprocess import OUTPUT, run, save, scratch  # noqa: F401

TEXTS = [f"document {number} ☃" for number in range(600)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def texts_written():
    return [bytes(sequence).decode() for (sequence,) in files.read(OUTPUT)]


def write(name):
    path = Path(name)
    if pack := {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}.get(path.suffix):
        return path.write_bytes(pack(LINES[:100]) + pack(LINES[100:]))  # as `cat` of two files gives
    arrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    if path.suffix == ".zst":
        return path.write_bytes(b"".join(arrow.compress(part, "zstd", True) for part in (LINES[:100], LINES[100:])))
    table = arrow.table({"id": range(len(TEXTS)), "text": TEXTS})
    if path.suffix == ".parquet":
        return parquet.write_table(table, path, row_group_size=250)
    with (arrow.ipc.new_stream if "stream" in name else arrow.ipc.new_file)(name, table.schema) as writer:
        return writer.write_table(table, max_chunksize=400)


FORMATS = ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.jsonl.bz2", "a.parquet", "file.arrow", "stream.arrow"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_documents_and_is_refused_by_name_when_cut(name):
    write(name)
    run("--input", name)
    assert texts_written() == TEXTS
    Path(name).write_bytes(Path(name).read_bytes()[:-40])
    with pytest.raises(UsageError, match=f"cannot read {name}"):
        run("--input", name)


def test_a_tables_missing_column_or_bad_row_is_named():
    arrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    parquet.write_table(arrow.table({"body": [*TEXTS, None]}), "a.parquet")
    with pytest.raises(UsageError, match=r"a\.parquet has no column 'text', only \['body'\]"):
        run("--input", "a.parquet")
    with pytest.raises(UsageError, match=r"a\.parquet, row 601: 'body' is null"):
        run("--input", "a.parquet", "--json-keys", "body")


@pytest.mark.parametrize("words", [["tree/**/*.jsonl*"], ["tree"], ["tree/**"], ["tree/a.jsonl", "--input", "tree/b"]])
def test_files_at_every_depth_and_of_every_input_are_read_once_and_counted(words, capsys):
    Path("tree/b/c/d").mkdir(parents=True)
    for name in ("a", "b/b", "b/c/d/c"):
        save([{"text": name}] * 2, f"tree/{name}.jsonl")
    run("--input", *words)
    assert texts_written() == ["a", "a", "b/b", "b/b", "b/c/d/c", "b/c/d/c"]
    assert "read 6 documents from 3 files" in capsys.readouterr().out


def test_what_else_a_folder_holds_is_named_and_not_read(caplog):
    Path("tree").mkdir()
    for name in ("README.md", "cache-1f.arrow", "dataset_info.json", ".hidden.jsonl"):
        Path("tree", name).write_text("no corpus")
    with pytest.raises(UsageError, match="--input tree holds no JSON Lines"):
        run("--input", "tree")
    save([{"text": "a"}], "tree/a.jsonl")
    for words in ("tree", "tree/**"):
        run("--input", words)
        assert texts_written() == ["a"]
    assert "not reading tree/README.md, tree/cache-1f.arrow," in caplog.text


def test_markers_stay_text_with_a_warning_unless_they_are_to_be_parsed(caplog):
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(["user hello"] * 3, 280, special_tokens=["<|im_start|>", "<|im_end|>"])
    theirs = transformers.TokenizersBackend(tokenizer_object=words._tokenizer, eos_token="<|im_end|>")
    theirs.save_pretrained("words")
    chat = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>"
    save([{"text": chat}])
    flags = "--tokenizer-type", "HFTokenizer", "--tokenizer-model", "words"

    run(*flags, "--parse-special-tokens")
    assert files.read(OUTPUT) == [[theirs.encode(chat)]]
    assert not caplog.text
    run(*flags)
    assert not {0, 1} & set(files.read(OUTPUT)[0][0])
    assert "<|im_start|> (2), <|im_end|> (1)" in caplog.text and "--parse-special-tokens" in caplog.text


def test_the_other_tokenizers_parse_their_markers_too():
    save([{"text": "a<|endoftext|>b"}])
    run("--parse-special-tokens")
    assert files.read(OUTPUT) == [[[97, 256, 98]]]


@pytest.mark.parametrize("count", [400, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_blend_of_many_datasets_works_under_the_usual_limit_of_open_files(count, tmp_path):
    words = []
    for number in range(count):
        words += ["1", files.write(tmp_path / str(number), [[number] * 9] * 2)]
    config = DataConfig(seq_length=4, data_path=tuple(words), split="1", data_cache_path=str(tmp_path / "cache"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        blend = build_datasets(config, (2 * count, 0, 0), 0)[0]
        samples = [blend[index]["text"].tolist() for index in range(2 * count)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(samples) == [[number] * 5 for number in range(count) for _ in range(2)]
    files.write(tmp_path / "0", [[7] * 9] * 2)
    with pytest.raises(UsageError, match="was changed or removed while the run was reading it"):
        blend.parts[0][0]
