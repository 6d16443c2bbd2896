"""The reasons to leave a run early. All ranks leave at the same iteration."""

import signal
import time
from pathlib import Path
from typing import Any

from megatron.config.run import LoopConfig
from megatron.parallel.group import Group

_REASONS = (None, "--exit-duration-in-mins has passed", "--kill-switch-file exists", "SIGTERM was received")


class EarlyExit:
    def __init__(self, config: LoopConfig, ranks: Group) -> None:
        self._config, self._ranks = config, ranks
        self._start, self._signalled = time.monotonic(), False
        if config.exit_signal_handler:
            signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, *_: Any) -> None:
        self._signalled = True

    def reason(self, iteration: int) -> str | None:
        config = self._config
        if config.exit_interval and iteration % config.exit_interval == 0:
            return "--exit-interval was reached"
        if not (config.exit_duration_in_mins or config.kill_switch_file or config.exit_signal_handler):
            return None
        seen = [
            True,
            bool(config.exit_duration_in_mins and time.monotonic() - self._start > 60 * config.exit_duration_in_mins),
            bool(config.kill_switch_file and Path(config.kill_switch_file).exists()),
            self._signalled,
        ]
        return _REASONS[max(self._ranks.gather_ints(max(index for index, found in enumerate(seen) if found)))]
