"""A new task: learn the map from each value of a sequence to the next one."""

from typing import Literal

import torch

from kan_engine.data.cells import read_cells
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.models.base import Model, Prediction
from kan_engine.models.file_format import read_column_scaling, write_column_scaling
from kan_engine.networks.network import Network
from kan_engine.optim.factory import choose_optimizer
from kan_engine.optim.loop import train
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.spec.base import ColumnName, Spec
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.spec.metrics import Metrics
from kan_engine.stats.scores import compute_scores
from kan_engine.tasks.base import Task


class RecurrenceSpec(Spec):
    kind: Literal["recurrence"] = "recurrence"
    column: ColumnName

    @property
    def columns(self):
        return (self.column,)

    def resolve_columns(self, profile, reserved=frozenset()):
        profile.get_number_column(self.column)
        return self

    def get_network_shape(self, profile):
        return 1, 1


class RecurrenceModel(Model):
    kind = "recurrence"
    description = "a recurrence model"

    def __init__(self, card, function, scaling):
        super().__init__(card, function)
        self.scaling = scaling

    def predict(self, columns, *, interval=None, derivatives=False):
        x = torch.from_numpy(self.scaling.transform_values(read_cells(columns, self.input_columns)))
        scaled = self.function.evaluate(x).numpy()[:, 0]
        return Prediction({"next": self.scaling.invert_values(scaled)}, [])

    def to_state(self):
        return write_column_scaling(self.scaling)

    @classmethod
    def from_state(cls, card, function, state):
        return cls(card, function, read_column_scaling(state))


class RecurrenceTask(Task):
    spec_classes = (RecurrenceSpec,)
    model_class = RecurrenceModel

    def fit_model(self, job):
        spec = job.spec
        column = ModelColumn(name=spec.task.column, type="number", role="input")
        values = read_cells(job.frame, [column])
        scaling = ColumnScaling().with_shift_and_scale(values.mean(), 2 * values.std())
        scaled = torch.from_numpy(scaling.transform_values(values))
        rows = Rows(scaled[:-1], scaled[1:])
        network = Network.build(spec.network, rows.x, 1, spec.seed)
        weight_count = len(network.weights)
        optimizer = choose_optimizer(spec.training, weight_count, len(rows.x), spec.seed)
        objective = SquaredError(network, rows)
        result = train(objective, network.weights, optimizer, job.progress, steps=30)
        network = network.with_weights(result.weights)
        predicted = scaling.invert_values(network.evaluate(rows.x).numpy())
        metrics = Metrics(
            parameters=weight_count,
            train=compute_scores(values[1:], predicted, [column.name]),
            held_out=None,
            held_out_from=None,
            optimizer=spec.training.select_optimizer(weight_count, len(rows.x)),
            steps=result.step_count,
            seconds=job.progress.seconds,
            stop_reason=result.stop_reason,
        )
        card = ModelCard(
            task=spec.task, parameters=weight_count, columns=(column,), metrics=metrics
        )
        return RecurrenceModel(card, network, scaling)
