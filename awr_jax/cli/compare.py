"""`awr compare`"""

import argparse

from awr_jax.training.run_comparison import compare_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs=2, metavar="WORKDIR")
    parser.epilog = "The exit code is 0 only if the runs are bit-identical."


def run(arguments: argparse.Namespace) -> int:
    comparison = compare_runs(*arguments.workdirs)
    print(comparison.report)
    return 0 if comparison.identical else 1
