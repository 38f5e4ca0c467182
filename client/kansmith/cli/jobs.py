"""The commands that follow and cancel runs and comparisons, and their reports."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Argument, Option

from kansmith import summaries
from kansmith.cli import output
from kansmith.cli.output import AsJson
from kansmith.cli.session import EXIT_FAILED, EXIT_INTERRUPTED, get_collection, open_client
from kansmith.client import Client
from kansmith.comparisons import Comparison
from kansmith.errors import KansmithError, RunFailed
from kansmith.models import Model
from kansmith.runs import Run

app = typer.Typer()

JobId = Annotated[str, Argument(metavar="ID", help="A run or comparison id.")]


@app.command()
def wait(
    id: JobId,
    timeout: Annotated[float | None, Option(min=0, help="Seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Follow a run or comparison to its end, and report it. Ctrl-C leaves it running."""
    with open_client(persistent=True) as client:
        job = _get_job(client, id)
        try:
            job.join(timeout)
        except KeyboardInterrupt:
            output.print_message(
                f"Stopped waiting. {id} is {job.status}; `kansmith cancel {id}` ends it."
            )
            raise typer.Exit(EXIT_INTERRUPTED) from None
        if isinstance(job, Run):
            report_run(job, as_json)
        else:
            report_comparison(job, as_json)


@app.command()
def cancel(id: JobId, as_json: AsJson = False) -> None:
    """Cancel a run or comparison. Fails if it had already succeeded or failed."""
    with open_client() as client:
        job = _get_job(client, id).cancel()
    if as_json:
        output.print_json(job.document)
    output.print_message(_describe_cancellation(job))
    if job.status != "canceled":
        raise typer.Exit(EXIT_FAILED)


def _get_job(client: Client, id: str) -> Run | Comparison:
    is_comparison = get_collection(client, id) is client.comparisons
    return client.comparisons.get(id) if is_comparison else client.runs.get(id)


def submit_and_wait[J: (Run, Comparison)](
    submit: Callable[[], J], detach: bool, as_json: bool
) -> J:
    """Submit a job and wait for it. Ctrl-C cancels the job and reports its status."""
    job = None
    try:
        with _defer_interrupt():
            job = submit()
        if detach:
            output.print_id(job, as_json)
            raise typer.Exit
        output.print_message(f"Started {job.id}.")
        return job.join()
    except KeyboardInterrupt:
        if job is None:
            output.print_message(
                "Interrupted while submitting. `kansmith runs` shows if it was accepted."
            )
        else:
            _cancel_interrupted_job(job, as_json)
        raise typer.Exit(EXIT_INTERRUPTED) from None


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Defer the first Ctrl-C to the end of the block, when the job's id is known."""
    interrupts = []

    def record_interrupt(*_: object) -> None:
        interrupts.append(True)
        signal.signal(signal.SIGINT, previous_handler)

    previous_handler = signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupts:
        raise KeyboardInterrupt


def _cancel_interrupted_job(job: Run | Comparison, as_json: bool) -> None:
    try:
        output.print_message(f"Interrupted. {_describe_cancellation(job.cancel())}")
    except KansmithError, KeyboardInterrupt:
        output.print_message(
            f"Interrupted. {job.id} may still be running: `kansmith cancel {job.id}`."
        )
    if as_json:
        output.print_json(job.document)


def _describe_cancellation(job: Run | Comparison) -> str:
    if job.status == "canceled":
        return f"{job.id} was canceled."
    return f"{job.id} had already {job.status}; `kansmith show {job.id}` reports it."


def report_run(run: Run, as_json: bool) -> Model:
    """Print an ended run. Raises `RunFailed` after printing any JSON."""
    if as_json:
        output.print_json(run.document)
    model = run.wait()
    if not as_json:
        _print_models(run, model)
    if model.pde and not model.pde["converged"]:
        raise RunFailed("not_converged", f"The solution {model.id} did not converge.", run)
    return model


def _print_models(run: Run, model: Model) -> None:
    output.print_summary(model.build_summary())
    formula_model = run.formula_model() if run.formula_model_id != model.id else None
    if formula_model:
        scores = summaries.label_main_scores(formula_model.metrics, formula_model.task)
        title = f"Less accurate, as a formula: {formula_model.id}"
        output.print_line()
        output.print_summary(summaries.summarize_equations(formula_model, title, [scores]))


def report_comparison(comparison: Comparison, as_json: bool) -> None:
    output.print_resource(comparison, as_json)
    comparison.wait()
