"""The solution of a PDE as graph operations."""

import numpy as np

from kan_engine.export.networks import write_network
from kan_engine.expressions.graph import Graph, Value
from kan_engine.models.pde import PdeModel


def write_pde_model(model: PdeModel, graph: Graph) -> dict[str, Value]:
    """Every window's network is evaluated, and each row takes the one that holds its time."""
    coordinates, report = model.task.coordinates, model.report
    variables = {name: graph.add_number_input(name) for name in coordinates}
    *earlier, outputs = (
        write_network(
            network,
            graph.concatenate(
                [
                    graph.add_expression(each, variables)
                    for each in scaling.build_inputs(coordinates)
                ]
            ),
        )
        for network, scaling in model.windows
    )
    for end, window_outputs in reversed(list(zip(report.windows, earlier, strict=True))):
        is_earlier = graph.apply("<", variables[report.time or coordinates[0]], end)
        outputs = graph.apply("where", is_earlier, window_outputs, outputs)
    fields = outputs * np.array(model.scaling.field_scales) + np.array(model.scaling.field_shifts)
    return {name: graph.take(fields, [index]) for index, name in enumerate(model.task.fields)}
