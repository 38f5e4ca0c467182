"""Run every CPU benchmark in sequence, each in its own process."""

import argparse
import subprocess
import sys

SCORING_PEERS = {
    "lotka": ["sindy"],
    "precision": ["pykan"],
    "tables": ["trees", "boosting", "gaussian"],
    "formulas": ["operon"],
    "refits": [],
    "dynamics": ["sindy"],
}


def build_commands(data_directory: str | None, mlflow_venv: str | None) -> list[list[str]]:
    """Return each module with its arguments. Those that need absent data or MLflow are omitted."""
    data = ["--data", data_directory] if data_directory else []
    commands = [
        ["scoring", suite, "--learner", learner, *data]
        for suite, peers in SCORING_PEERS.items()
        for learner in ["kansmith", *peers]
        if data or suite == "lotka"
    ]
    return [
        *commands,
        ["fits"],
        ["steps"],
        ["serving", *(["--peers", mlflow_venv] if mlflow_venv else [])],
        ["interfaces"],
        ["queueing"],
        ["listing"],
        ["tables", "--million", *data],
        ["dynamics", "fields", *(["measured", *data] if data else [])],
        ["formulas", "laws", "nested", "lotka", *(["nist", "pendulum", *data] if data else [])],
        ["constants", "coverage", "speed", *(["nist", *data] if data else [])],
        ["inference", "tables"],
        ["typed_odes"],
        ["editing"],
        ["pdes", "standard", "further", "layers", "peers"],
        ["operators"],
        ["operators", "layers"],
        ["paper"],
        ["soak"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", metavar="DIRECTORY", help="see docs/benchmarks.md")
    parser.add_argument("--mlflow", metavar="VENV", help="a virtual environment that has MLflow")
    options = parser.parse_args()
    failed_commands = []
    for module, *arguments in build_commands(options.data, options.mlflow):
        command = ["-m", f"benchmarks.{module}", *arguments]
        print("\n$ python", *command, flush=True)
        if subprocess.call([sys.executable, *command]):
            failed_commands.append(" ".join(command[1:]))
    sys.exit("\n".join(["Failed:", *failed_commands]) if failed_commands else 0)


if __name__ == "__main__":
    main()
