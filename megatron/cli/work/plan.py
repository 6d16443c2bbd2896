"""Plans a job, and prints the result."""

import argparse
import json
import sys
from functools import partial

from megatron.config.devices import Device
from megatron.planning import report
from megatron.planning.estimator import Estimator
from megatron.planning.job import Job
from megatron.planning.machine import Machine
from megatron.planning.ranks import Parse
from megatron.planning.search import Plan, Search, at_longest, judge, on_fewest_ranks


def plan(parse: Parse, options: argparse.Namespace, device: Device) -> None:
    say = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    job = Job.read(parse, options.ranks, finds_length=options.longest, keeps_layout=options.only_this_layout)
    estimator = Estimator(Machine(device, options.ranks, options.ranks_per_node), job.model.params_dtype)
    machine = estimator.machine
    if not options.json:
        say(f"Planning for {report.describe_machine(machine)}\n")

    if options.only_this_layout and not options.longest:
        plans = [judge(job, estimator)]
        excess = report.describe_excess(plans[0].estimate, machine)
        notes = [f"It does not fit: it needs {excess}." if excess else "It fits."]
    else:
        plans, notes = _search(Search(job, estimator), options)

    if options.json:
        print(json.dumps(report.as_json(plans), indent=2))
        if plans:
            return
    for number, each in enumerate(plans, 1):
        say(f"{f'{number}.':4}{report.describe(each, machine)}\n")
    say("\n".join(notes))


def _search(search: Search, options: argparse.Namespace) -> tuple[list[Plan], list[str]]:
    """The layouts that fit, and what to say after them."""
    notes = []
    if options.longest and (longest := at_longest(search)):
        search = longest
        length = search.job.seq_length
        notes.append(f"The longest sequence that fits has {length:,} tokens.")
        if length == search.job.most_tokens:
            notes.append("The model has positions for no more.")
    plans = search.fastest(options.candidates)
    if not plans:
        return [], _what_would_fit(search)
    more = "; --candidates N traces more" if len(search.plans) < search.layout_count else ""
    notes.append(
        f"These are estimates. {len(search.plans)} of {search.layout_count:,} layouts were traced, and {len(plans)} of "
        f"them fit{more}."
    )
    if len({plan.estimate.samples for plan in plans}) > 1:
        notes.append("Without --global-batch-size their batches differ, and so would their results.")
    return plans, notes


def _what_would_fit(search: Search) -> list[str]:
    machine, least = search.machine, min(search.plans, key=lambda plan: plan.load)
    notes = [
        f"Nothing fits. The least that a layout needs is {report.describe_excess(least.estimate, machine)}:\n",
        f"    {report.describe(least, machine)}\n",
    ]
    if larger := on_fewest_ranks(search):
        return [*notes, f"With --ranks {larger.ranks} it would fit:\n", f"    {report.describe(larger, machine)}"]
    return [*notes, "More ranks do not make it fit. Give fewer layout flags, or a shorter --seq-length."]
