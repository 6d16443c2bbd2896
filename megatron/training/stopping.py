"""The reasons to leave a run early. All ranks leave at the same iteration."""

import signal
import time
from pathlib import Path

from megatron.config.run import LoopConfig
from megatron.parallel.group import Group

# Ranks exchange a reason as its index here, and the highest index wins.
_REASONS = (None, "--exit-duration-in-mins has passed", "--kill-switch-file exists", "SIGTERM was received")
_NO_REASON, _OUT_OF_TIME, _KILL_SWITCH, _SIGNAL = range(len(_REASONS))


class EarlyExit:
    def __init__(self, config: LoopConfig, ranks: Group) -> None:
        self._config, self._ranks = config, ranks
        self._start, self._signalled = time.monotonic(), False
        if config.exit_signal_handler:
            signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def reason(self, iteration: int) -> str | None:
        config = self._config
        if config.exit_interval and iteration % config.exit_interval == 0:
            return "--exit-interval was reached"
        if not (config.exit_duration_in_mins or config.kill_switch_file or config.exit_signal_handler):
            return None
        return _REASONS[max(self._ranks.gather_ints(self._own_reason()))]

    def _own_reason(self) -> int:
        config = self._config
        if self._signalled:
            return _SIGNAL
        if config.kill_switch_file and Path(config.kill_switch_file).exists():
            return _KILL_SWITCH
        if config.exit_duration_in_mins and time.monotonic() - self._start > 60 * config.exit_duration_in_mins:
            return _OUT_OF_TIME
        return _NO_REASON
