"""Apply a job's edits to one network of its parent model."""

from kan_engine.networks.network import Network
from kan_engine.simplify.draft import EditableNetwork
from kan_engine.simplify.editor import Editor
from kan_engine.simplify.trainer import EditTrainer
from kan_engine.tasks.base import Job


def edit_network(job: Job, network: Network, trainer: EditTrainer) -> Editor:
    assert job.parent
    input_indices: dict[str, list[int]] = {}
    for index, port in enumerate(job.parent.describe_structure().inputs):
        input_indices.setdefault(port.column, []).append(index)
    editor = Editor(
        EditableNetwork(network, trainer.x), trainer, input_indices, job.progress, job.spec.seed
    )
    editor.apply_edits(job.spec.edits)
    return editor
