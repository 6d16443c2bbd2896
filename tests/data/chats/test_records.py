import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from megatron.data import inputs
from megatron.errors import UsageError
from tests.data.chats.templates import CHATML, load, load_one, targets, tokenizer_of, turns, write

MESSAGES = turns("Who", "me", "Is it\n\nblue", "Yes", system="So")
SHAREGPT = [{"from": ("human", "gpt")[i % 2], "value": turn["content"]} for i, turn in enumerate(MESSAGES[1:])]
BOTH, LAST = ["me<|im_end|>", "Yes<|im_end|>"], ["Yes<|im_end|>"]
GOOD = {"messages": turns("Who", "me")}


@pytest.fixture(scope="module")
def chatml():
    return tokenizer_of("chatml")


def in_parts(turn):
    return {**turn, "content": [{"type": "text", "text": text} for text in (turn["content"][:1], turn["content"][1:])]}


def with_reply(**fields):
    return {"messages": [*turns("Who"), {"role": "assistant", "content": "me", **fields}]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": MESSAGES, "id": 7, "tools": None, "images": []}, BOTH),
        ({"messages": list(map(in_parts, MESSAGES))}, BOTH),
        ({"messages": json.dumps(MESSAGES)}, BOTH),
        ({"messages": [{**turn, "weight": int(turn["content"] == "Yes")} for turn in MESSAGES]}, LAST),
        ({"conversations": SHAREGPT, "system": "So"}, BOTH),
        ({"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}, LAST),
        ({"prompt": MESSAGES[1:-1], "completion": "Yes", "system": "So"}, LAST),
        ({"instruction": "Is it", "input": "blue", "output": "Yes", "system": "So", "history": [["Who", "me"]]}, BOTH),
    ],
)
def test_every_format_gives_the_same_conversation(record, expected, chatml, tmp_path):
    [conversation] = load_one(tmp_path, chatml, record)
    assert conversation.tokens.tolist() == chatml.apply_chat_template(MESSAGES, return_dict=False)
    assert targets(chatml, conversation) == expected


def test_every_spelling_of_tool_use_gives_the_same_conversation(tmp_path):
    tokenizer, (question, reply) = tokenizer_of("qwen3"), turns("Who", "me")
    tools, function = [{"name": "sky"}], {"name": "sky", "arguments": {"is": 1}}
    result = {"role": "tool", "content": '[{"title": "a", "text": "b"}]'}
    calls = [{"function": {"name": "sky", "arguments": '{"is":1}'}}]
    sharegpt = [("human", "Who"), ("function_call", json.dumps(function)), ("observation", result["content"])]
    records = [
        {"messages": [question, {"role": "assistant", "content": None, "tool_calls": calls}, result, reply]},
        {
            "messages": [
                question,
                {"role": "assistant", "function_call": function},
                {**result, "role": "function"},
                reply,
            ]
        },
        {"conversations": [{"from": who, "value": text} for who, text in [*sharegpt, ("gpt", "me")]]},
    ]
    records[1]["messages"][2]["content"] = json.loads(result["content"])
    for record, spelling in zip(records, (tools, [json.dumps(tools[0])], json.dumps(tools)), strict=True):
        record["tools"] = spelling
    plain = [question, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}, result, reply]
    expected = tokenizer.apply_chat_template(plain, tools=tools, return_dict=False)
    chats = load(write(tmp_path / "chats.jsonl", records), tokenizer)
    assert [chats[index][0].tokens.tolist() for index in range(3)] == [expected] * 3


def test_a_record_sets_variables_of_the_template(tmp_path):
    tokenizer = tokenizer_of("chatml", "{{ mood }}" + CHATML)
    [conversation] = load_one(tmp_path, tokenizer, {**GOOD, "chat_template_kwargs": {"mood": "blue"}})
    assert tokenizer.decode(conversation.tokens).startswith("blue<|im_start|>")


@pytest.mark.parametrize(("prompt", "completion"), [("the sky is", " blue"), ("<s> the sky is", " blue</s>")])
def test_plain_strings_get_no_template_and_one_start_and_end_of_text(prompt, completion, tmp_path):
    tokenizer = tokenizer_of("llama2")
    tokenizer.chat_template = None
    [conversation] = load_one(tmp_path, tokenizer, {"prompt": prompt, "completion": completion})
    assert conversation.tokens.tolist() == [*tokenizer.encode("the sky is blue"), tokenizer.eos_token_id]
    assert targets(tokenizer, conversation) == [" blue</s>"]


PROMPT, CHOSEN, REJECTED = MESSAGES[:-1], MESSAGES[-1:], [{"role": "assistant", "content": "Yes, blue"}]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": PROMPT, "chosen": CHOSEN, "rejected": REJECTED},
        {"prompt": PROMPT, "chosen": "Yes", "rejected": "Yes, blue"},
        {"chosen": PROMPT + CHOSEN, "rejected": PROMPT + REJECTED},
        {"prompt": "Who", "chosen": PROMPT + CHOSEN, "rejected": PROMPT + REJECTED, "messages": MESSAGES},
        {"prompt": PROMPT, "chosen": PROMPT + CHOSEN, "rejected": PROMPT + REJECTED},
        {"conversations": SHAREGPT[:-1], "system": "So", "chosen": SHAREGPT[-1], "rejected": REJECTED[0]},
    ],
)
def test_only_the_differing_reply_of_a_pair_is_a_target(record, chatml, tmp_path):
    pair = load_one(tmp_path, chatml, record, pairs=True)
    for side, reply in zip(pair, (CHOSEN, REJECTED), strict=True):
        assert side.tokens.tolist() == chatml.apply_chat_template(PROMPT + reply, return_dict=False)
    assert [targets(chatml, side) for side in pair] == [["Yes<|im_end|>"], ["Yes, blue<|im_end|>"]]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "the sky", "chosen": " is", "rejected": " blue"}, [" is</s>", " blue</s>"]),
        ({"chosen": "the sky is", "rejected": "the sky blue"}, [" is</s>", " blue</s>"]),
        # The header's newline joins those of the first reply in one token.
        ({"prompt": PROMPT, "chosen": "\n\nme", "rejected": "me"}, ["\n\n\nme<|im_end|>", "\nme<|im_end|>"]),
    ],
)
def test_both_sides_of_a_pair_have_the_same_tokens_before_their_targets(record, expected, chatml, tmp_path):
    pair = load_one(tmp_path, chatml, record, pairs=True)
    chosen, rejected = (side.tokens[: side.is_target.argmax()].tolist() for side in pair)
    assert chosen == rejected
    assert [targets(chatml, side)[0] for side in pair] == expected


def test_a_pair_whose_prompt_the_template_writes_in_two_ways_is_refused(tmp_path):
    record = {"prompt": turns("Who", system="So"), "chosen": MESSAGES[2:], "rejected": REJECTED}
    with pytest.raises(UsageError, match="line 1: the prompt comes out differently"):
        load_one(tmp_path, tokenizer_of("mistral"), record, pairs=True)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ([1], "not a JSON object"),
        ({"text": "Who"}, r"keys \['text'\].*pretrain"),
        ({"messages": []}, "no reply of the assistant"),
        ({"messages": turns("Who")}, "no reply of the assistant"),
        (with_reply(weight=0), "no reply of the assistant"),
        (with_reply(weight=0.5), "turn 2 of 'messages': 'weight' is 0.5"),
        (with_reply(role="user", weight=1), "only replies are trained on"),
        (with_reply(role="narrator"), 'role "narrator" is unknown'),
        (with_reply(content=None), 'no "content"'),
        (with_reply(content=4), "content is 4"),
        (with_reply(content="\ud83d"), "surrogate"),
        (with_reply(content=[{"type": "image_url", "image_url": {}}]), "only text"),
        (with_reply(content=[{"type": "input_audio"}]), "only text"),
        ({**GOOD, "images": ["a.png"]}, "only text"),
        (with_reply(tool_calls=[{"name": "sky", "arguments": "{"}]), '"arguments" of sky .* not JSON'),
        ({"messages": MESSAGES, "system": "Else"}, "both 'system' and another"),
        ({**GOOD, "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ({"prompt": "Who", "completion": "me", "system": "So"}, "'system' has no place"),
        ({"prompt": "Who", "completion": "me", "label": False}, "'label' is false"),
        ({"prompt": "", "completion": ""}, "no token to train on"),
        ({"prompt": "Who", "chosen": "me", "rejected": "Yes"}, "--objective dpo"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, reason, chatml, tmp_path):
    with pytest.raises(UsageError, match=f"chats.jsonl, line 2: .*{reason}"):
        load(write(tmp_path / "chats.jsonl", [GOOD, record]), chatml)
    assert [path.suffix for path in (tmp_path / ".cache").iterdir()] in ([], [".lock"])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (GOOD, "--objective sft"),
        ({"chosen": turns("Who", "me"), "rejected": turns("Is", "me")}, "turn 1 of 'chosen' is not one"),
        ({"chosen": CHOSEN, "rejected": REJECTED}, "no prompt"),
        ({"question": "Who", "chosen": "It is me", "rejected": "It is"}, "if 'question' is the prompt"),
    ],
)
def test_a_bad_pair_is_refused(record, reason, chatml, tmp_path):
    with pytest.raises(UsageError, match=f"line 1: .*{reason}"):
        load_one(tmp_path, chatml, record, pairs=True)


def test_every_kind_of_file_gives_the_same_conversations(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "CHUNK_BYTES", 7)  # so that a list's records are cut at many places
    tokenizer = tokenizer_of("qwen3")
    records = [with_reply(tool_calls=[{"name": "sky", "arguments": {key: False}}]) for key in "ab"]
    records += [{"messages": turns("Who", "é🙂" * count), "tools": [{"name": "sky"}]} for count in range(20)]
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a.json").write_text(json.dumps(records, indent=1), encoding="utf-8-sig", newline="\r\n")
    (folder / "b.json.gz").write_bytes(gzip.compress(json.dumps(records, ensure_ascii=False).encode()))
    parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), folder / "c.parquet")
    expected = load(write(tmp_path / "chats.jsonl", records * 3), tokenizer)
    assert len(expected) == 66
    assert load(folder, tokenizer).fingerprint == expected.fingerprint
    assert (
        load(tmp_path / "dat?/*.*", tokenizer, cache_folder=str(tmp_path / "other")).fingerprint == expected.fingerprint
    )


LINE = json.dumps(GOOD)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'[\n{LINE},\n\n{{\n"messages": []}}]', "line 4: it has no reply"),
        (f'[{LINE},\n{{\n"messages": oops}},\n{LINE}]', r"line 2: this record is not JSON \(.*line 3\)"),
        (f"[{LINE}\n{LINE}]", "line 2: the JSON list has '{' where ',' belongs"),
        (f"[{LINE},\n{LINE}", "line 2: the JSON list ends before"),
        (f"[{LINE}]\n[{LINE}]", "line 2: there is more after"),
        (f"[{LINE},\n{LINE.replace('Who', 'é')}]", "line 2: .*not UTF-8"),
        (f"{LINE}\n\n{LINE.replace('Who', 'é')}", "line 3: .*not UTF-8"),
        (f"{LINE}\n{LINE[:-1]}", "line 2: not JSON"),
        ("[]", "holds no records"),
        ("\n", "holds no records"),
    ],
)
def test_a_bad_file_is_named_with_its_line(content, message, chatml, tmp_path):
    (tmp_path / "chats.json").write_text(content, encoding="latin-1")
    with pytest.raises(UsageError, match=f"chats.json,? {message}"):
        load(tmp_path / "chats.json", chatml)


def test_a_bad_record_of_a_table_is_named_by_its_row(chatml, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([GOOD] * 299 + [{"messages": None}]), tmp_path / "chats.parquet")
    with pytest.raises(UsageError, match=r"chats\.parquet, row 300: "):
        load(tmp_path / "chats.parquet", chatml)


@pytest.mark.parametrize("name", ["data/text", "data/text.bin", "data"])
def test_an_indexed_dataset_is_refused(name, chatml, tmp_path):
    (tmp_path / "data").mkdir()
    for ending in ("bin", "idx"):
        (tmp_path / f"data/text.{ending}").touch()
    with pytest.raises(UsageError, match=r"is an indexed dataset.*pretrain"):
        load(tmp_path / name, chatml)
