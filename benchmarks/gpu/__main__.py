"""Check the CUDA backend against the CPU and the PyTorch definition, then time it."""

import argparse
import os
import sys

import torch

SUITES = ("checks", "adam", "seeds", "million", "schroedinger", "routing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument(
        "--interpret", action="store_true", help="check the kernels on a CPU, and time nothing"
    )
    parser.add_argument(
        "--count", action="store_true", help="count each step's launches and host reads on a CPU"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    if options.interpret or options.count:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    elif not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device. Use --interpret to check the kernels without one.")

    from benchmarks.gpu import adam, checks, fits, operations

    if options.count:
        operations.print_operation_counts()
        return
    if options.interpret:
        sys.exit(checks.check_interpreted_kernels())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    suites = options.suites or SUITES
    if "checks" in suites and (failure := checks.check_device()):
        sys.exit(failure)
    for name, time_suite in {
        "adam": adam.time_adam_steps,
        "seeds": fits.time_seeds,
        "million": fits.time_million_rows,
        "schroedinger": fits.time_schroedinger,
        "routing": fits.time_routing,
    }.items():
        if name in suites:
            time_suite()


if __name__ == "__main__":
    main()
