"""The process in which a starting run has itself traced. Its last line says what the run lacks, or is empty."""

import pickle
import sys


def main() -> None:
    run, machine = pickle.load(sys.stdin.buffer)  # from warning.py

    from megatron.planning.tracing.fake_machine import prepare

    prepare(machine.device)
    from megatron.planning.estimator import Estimator
    from megatron.planning.report import describe_excess

    estimator = Estimator(machine, run.model.params_dtype)
    print(describe_excess(estimator.estimate([run])[0], estimator.machine))


if __name__ == "__main__":
    main()
