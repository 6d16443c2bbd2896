"""Keeps the lists in docs/flags.md in step. `python -m tests.arguments.test_manual` writes them again."""

from collections import defaultdict
from pathlib import Path

from megatron.config.deepspeed_json.keys import CHOICE_KEYS, FLAG_KEYS, NEUTRAL_VALUES, NO_OP_KEYS, PASSED_KEYS
from megatron.config.flags import FLAGS, SECTIONS, Kind

MANUAL = Path(__file__).parents[2] / "docs/flags.md"
MARK = "<!-- The rest is written by `python -m tests.arguments.test_manual`. -->\n"


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def built_row(flag):
    choices = [choice for choice in flag.choices or () if choice not in flag.unbuilt_choices]
    default = "" if flag.type is None or flag.default is None else code([flag.default])
    return code(flag.names), default, flag.note + (f". One of {code(choices)}" if choices else "")


def by_note(kind):
    groups = defaultdict(list)
    for flag in FLAGS.values():
        if flag.kind is kind:
            groups[flag.note] += flag.names
        if kind is Kind.REFUSED:
            for choice, feature in flag.unbuilt_choices.items():
                groups[feature].append(flag.spell(choice))
    return groups


def lists():
    text = "\n## Built flags\n"
    for title, flags in SECTIONS.items():
        if rows := [built_row(flag) for flag in flags if flag.kind is Kind.BUILT]:
            text += table(f"### {title}", ("Flag", "Default", "Meaning"), rows)
    text += table("## No-ops", ("Why", "Flags"), [(why, code(names)) for why, names in by_note(Kind.NO_OP).items()])
    settings = by_note(Kind.SETTING)
    rows = [(f.name, code(names), f.way_out, code(settings[f])) for f, names in by_note(Kind.REFUSED).items()]
    text += table("## Not built", ("Feature", "Refused", "Way out", "Its settings, accepted"), rows)
    rows = [(code([key]), code(FLAGS[dest].names)) for key, (dest, _) in sorted({**FLAG_KEYS, **CHOICE_KEYS}.items())]
    rows += [
        (code(PASSED_KEYS), "Given to DeepSpeed"),
        (code(NO_OP_KEYS), "No-ops"),
        (code(f"{key}: {str(value).lower()}" for key, value in NEUTRAL_VALUES.items()), "Accepted at this value only"),
    ]
    return text + table("## JSON keys", ("Key", "Flag or treatment"), rows)


def test_the_manual_lists_what_the_tables_hold():
    assert MANUAL.read_text().partition(MARK)[2] == lists(), "run python -m tests.arguments.test_manual"


def test_the_manual_names_every_flag():
    text = MANUAL.read_text()
    assert [name for flag in FLAGS.values() for name in flag.names if f"`{name}`" not in text] == []


if __name__ == "__main__":
    MANUAL.write_text(MANUAL.read_text().partition(MARK)[0] + MARK + lists())
