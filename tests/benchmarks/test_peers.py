"""That Lockstep is compared with the fastest way to run a peer."""

from tests.benchmarks.scripts import script

common = script("common")


def test_a_way_that_starts_a_little_behind_can_still_win_and_one_far_behind_runs_once(monkeypatch):
    def side(*seconds):
        return iter(seconds).__next__

    monkeypatch.setattr(common, "take_turns", lambda sides, rounds: [[run() for _ in range(rounds)] for run in sides])
    peers = {"slow": side(10), "early": side(4, 5, 5), "late": side(4.5, 2, 2)}
    ours, theirs = common.race(side(1, 1, 1), peers, 3)
    fastest, cell = common.fastest_peer(theirs, 100)
    assert cell == "50.0 late; 20.0 early; 10.0 slow"
    assert common.ratio_cell(ours, fastest) == "2.00 (2.00-4.50)"
