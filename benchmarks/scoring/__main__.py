"""Score Kansmith or a peer on one suite. Prints one JSON line for each case, then a summary.

    python -m benchmarks.scoring tables --data DIRECTORY
    python -m benchmarks.scoring formulas --data DIRECTORY --learner operon --every 5

docs/benchmarks.md describes the files in DIRECTORY.
"""

import argparse
import json
import warnings
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
from scipy.stats import gmean

from benchmarks.scoring.peers import PEERS
from benchmarks.scoring.service import start_service_learner
from benchmarks.scoring.suites import SUITES, SuiteOptions


def summarize_cases(cases):
    """Aggregate each score by noise level.

    Booleans give their mean, `rmse` its geometric mean, and other scores their median.
    """
    frame = pd.DataFrame(cases).drop(columns=["case", "text"], errors="ignore")
    groups = frame.groupby("noise") if "noise" in frame else [(None, frame)]
    summary = {}
    for noise, group in groups:
        for name, scores in group.drop(columns="noise", errors="ignore").items():
            if scores.dtype == bool:
                value = scores.mean()
            else:
                value = gmean(scores) if name == "rmse" else scores.median()
            summary[name if noise is None else f"{name}@{noise:g}"] = float(f"{value:.4g}")
    return summary


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--learner", choices=["kansmith", *PEERS], default="kansmith")
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="for most suites")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score every Nth problem")
    arguments = parser.parse_args()
    suite, peer = SUITES[arguments.suite], PEERS.get(arguments.learner)
    if suite.needs_data and not arguments.data:
        parser.error(f"{arguments.suite} needs --data")
    if peer and not hasattr(peer, suite.learner_method):
        suitable = [name for name in PEERS if hasattr(PEERS[name], suite.learner_method)]
        parser.error(f"the peers for {arguments.suite} are: {', '.join(suitable)}")

    warnings.simplefilter("ignore")
    options, cases = SuiteOptions(arguments.data, arguments.seed, arguments.every), []
    with nullcontext(peer) if peer else start_service_learner() as learner:
        for case in suite.score_cases(learner, options):
            print(json.dumps(case), flush=True)
            cases.append(case)
    print(json.dumps(summarize_cases(cases)))


if __name__ == "__main__":
    main()
