import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron.data.chats import cache
from megatron.errors import UsageError
from tests.data.chats.templates import CHATML, load, targets, tokenizer_of, turns, write

SHORT, LONG_REPLY, LONG_QUESTION = turns("Who", "me"), turns("Who", "Yes" + " me" * 60), turns("Who" + " me" * 70, "me")


@pytest.fixture
def chatml():
    return tokenizer_of("chatml")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "chats.jsonl", [{"messages": each} for each in (SHORT, LONG_REPLY, LONG_QUESTION, SHORT)])


@pytest.fixture
def reads(monkeypatch):
    """The files that have been tokenized."""
    paths, read_records = [], cache.read_records
    monkeypatch.setattr(cache, "read_records", lambda path: paths.append(path) or read_records(path))
    return paths


def ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, return_dict=False)


def test_a_long_conversation_is_an_error_with_the_ways_out(path, chatml):
    first, longest = len(ids(chatml, LONG_REPLY)), len(ids(chatml, LONG_QUESTION))
    message = f"line 2: .* {first} tokens.* 2 of 4 conversations.*--seq-length {longest},.*truncate.*drop"
    with pytest.raises(UsageError, match=message):
        load(path, chatml, longest=50)
    assert len(load(path, chatml, longest=longest).notes) == 1


def test_dropping_is_counted(path, chatml):
    chats = load(path, chatml, longest=50, too_long="drop")
    assert [chats[index][0].tokens.tolist() for index in range(len(chats))] == [ids(chatml, SHORT)] * 2
    assert chats.notes[1:] == ["dropped 2 of 4 conversations for being longer than --seq-length 50"]
    assert chats.place(1).endswith("line 4")
    assert chats.fingerprint != load(path, chatml).fingerprint


def test_cutting_is_counted_and_drops_what_has_no_target_left(path, chatml):
    whole, chats = load(path, chatml), load(path, chatml, longest=50, too_long="truncate")
    assert chats.lengths.tolist() == [[len(ids(chatml, SHORT))], [50], [len(ids(chatml, SHORT))]]
    assert chats[1][0].tokens.tolist() == ids(chatml, LONG_REPLY)[:50]
    assert targets(chatml, chats[1][0])[0].endswith(" me")
    kept = sum(chats[index][0].is_target.sum() for index in range(3))
    lost = sum(whole[index][0].is_target.sum() for index in range(4)) - kept
    assert f" {kept} targets" in chats.notes[0]
    assert chats.notes[1:] == [
        f"cut 2 of 4 conversations to --seq-length 50, which lost {lost} targets",
        "dropped 1 of those, which had no target left",
    ]


@pytest.mark.parametrize("too_long", ["truncate", "drop"])
def test_leaving_nothing_is_an_error(too_long, path, chatml):
    with pytest.raises(UsageError, match="leaves nothing to train on"):
        load(path, chatml, longest=5, too_long=too_long)


def test_a_pair_is_dropped_whole(chatml, tmp_path):
    path = write(tmp_path / "pairs.jsonl", [{"chosen": SHORT, "rejected": each} for each in (LONG_REPLY, SHORT)])
    chats = load(path, chatml, pairs=True, longest=50, too_long="drop")
    assert chats.lengths.tolist() == [[len(ids(chatml, SHORT))] * 2]
    assert "pairs whose two sides are the same, and so teach nothing: 1" in chats.notes


def test_files_are_tokenized_again_only_when_the_result_could_differ(path, chatml, reads):
    first = load(path, chatml)
    load(path, chatml, longest=50, too_long="drop")
    assert load(path, tokenizer_of("chatml")).fingerprint == first.fingerprint
    assert len(reads) == 1

    fingerprints = {first.fingerprint, load(path, tokenizer_of("chatml", CHATML.replace("help", "talk"))).fingerprint}
    chatml.add_tokens(["You"])
    fingerprints.add(load(path, chatml).fingerprint)
    before = path.stat()
    path.write_text(path.read_text().replace("Yes", "sky"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fingerprints.add(load(path, chatml).fingerprint)
    assert len(fingerprints) == len(reads) == 4


def test_one_of_several_ranks_does_the_work(path, reads):
    tokenizers = [tokenizer_of("chatml") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert len({chats.fingerprint for chats in pool.map(lambda each: load(path, each), tokenizers)}) == 1
    assert len(reads) == 1


@pytest.mark.parametrize("name", ["tokens", "entries", "summary.json"])
def test_a_cache_that_is_cut_short_is_built_again(name, path, chatml):
    load(path, chatml)
    [damaged] = path.parent.glob(f".cache/*/{name}")
    os.truncate(damaged, 24)
    assert load(path, chatml)[3][0].tokens.tolist() == ids(chatml, SHORT)


def test_the_default_cache_is_not_beside_the_data(path, chatml, tmp_path_factory, monkeypatch, capsys):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    load(path, chatml, cache_folder=None, shows_progress=True)
    assert list(path.parent.iterdir()) == [path]
    assert list(home.glob("lockstep/chats-*/tokens"))
    assert "tokenizing: 4 records" in capsys.readouterr().err
    with pytest.raises(UsageError, match="give --data-cache-path a writable folder"):
        load(path, chatml, cache_folder=str(path / "cache"))
