"""Application of edits to a network. Training is delegated to the task's `EditTrainer`."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import assert_never

import numpy as np
import torch

from kan_engine.networks.edited_network import LEARNED, REMOVED
from kan_engine.optim.objective import Penalty
from kan_engine.optim.progress import Progress
from kan_engine.simplify.attribution import compute_attribution
from kan_engine.simplify.draft import EdgeIndex, EditableLayer, EditableNetwork, Mask
from kan_engine.simplify.matching import Match, get_complexity, match_functions, sample_points
from kan_engine.simplify.sparsity import SparsityPenalty
from kan_engine.simplify.trainer import EditTrainer
from kan_engine.simplify.widening import widen_layer
from kan_engine.spec import edits

SPARSITY_STEPS = 200
REFIT_STEPS = 40
"""Both count Levenberg-Marquardt steps. Other optimisers get an equivalent compute budget."""
NEGLIGIBLE_ERROR = 1e-3
"""An increase in scaled error that is always accepted, so that exact fits can be pruned."""
ROUNDING_ERROR = 1e-9
"""A scaled error below this value is floating-point rounding."""
SYMBOLIFY_ROUNDS = 8
MAX_REPLACEMENT_ATTEMPTS = 20
MAX_SYMBOLIC_EDGES = 500


class EditError(Exception):
    """An edit cannot be applied. The message follows a prefix such as "Edit 2 (fix_edge)"."""


class Editor:
    """Applies each kind of edit with one method, and collects notices for the user."""

    def __init__(
        self,
        network: EditableNetwork,
        trainer: EditTrainer,
        column_inputs: Mapping[str, Sequence[int]],
        progress: Progress,
        seed: int = 0,
    ) -> None:
        """`column_inputs` maps each column name to the indices of its network inputs."""
        self.network = network
        self.trainer = trainer
        self.column_inputs = column_inputs
        self.progress = progress
        self.generator = torch.Generator().manual_seed(seed)
        self.notices: list[str] = []
        self._needs_refit = False
        """Whether a penalty has biased the weights, so that an unpenalised refit is needed."""

    @torch.no_grad()
    def apply_edits(self, requested_edits: Sequence[edits.Edit]) -> None:
        initial_error = self._compute_error()
        for edit_number, edit in enumerate(requested_edits, start=1):
            if self.progress.stop_reason == "canceled":
                return
            try:
                self._apply_edit(edit)
                if not self._is_defined():
                    raise EditError(
                        "leaves a fixed edge undefined on some rows. Free that edge first"
                    )
            except EditError as error:
                raise edits.make_edit_error(edit_number, edit, str(error)) from None
        if (
            not (final_error := self._compute_error())
            <= 1.5 * initial_error + 10 * NEGLIGIBLE_ERROR
        ):
            self.notices.append(
                f"The edits raised the error in scaled units from {initial_error:.2g} "
                f"to {final_error:.2g}. "
                'A "retrain" edit may lower it, and the parent model is unchanged.'
            )

    def sparsify_network(self, edit: edits.Sparsify) -> None:
        # Spurious edges reduce the loss on noisy data, so removing them needs a larger penalty.
        strength = edit.strength or min(0.003 + 0.02 * self._compute_error(), 0.01)
        l1, entropy = (
            strength * self.trainer.penalty_scale * coefficient
            for coefficient in (edit.l1, edit.entropy)
        )
        penalty = SparsityPenalty(self.network.build_network(), self.network.x, l1, entropy)
        with self.progress.limit_budget(edit.steps):
            self._train_network(edit.steps or SPARSITY_STEPS, "sparsify", penalty)
        self._needs_refit = True

    def prune_network(self, edit: edits.Prune) -> None:
        """Prune and retrain. If the error exceeds the tolerance, retry with lower thresholds."""
        snapshot = self._take_snapshot()
        initial_edge_count = self.network.edge_count
        previous_masks = self.network.make_empty_masks()
        max_error = self._compute_error() * (1 + edit.tolerance) + NEGLIGIBLE_ERROR
        for threshold in (edit.threshold, edit.threshold / 3, edit.threshold / 10):
            masks = self._find_weak_edges(threshold, edit.parts)
            if all(map(np.array_equal, masks, previous_masks)) or not any(map(np.any, masks)):
                continue
            self.network.remove_edges(previous_masks := masks, tolerance=threshold)
            self._train_network(None, "prune")
            if self._compute_error() <= max_error and self._is_defined():
                edge_count = self.network.edge_count
                self.notices.append(
                    f"Pruning at {threshold:.2g} kept {edge_count} of {initial_edge_count} edges."
                )
                return
            self._restore_snapshot(snapshot)
        if self._needs_refit:
            self._train_network(None, "prune")
        self.notices.append(
            'Pruning was undone, as it raised the error by more than "tolerance" allows.'
            if any(map(np.any, previous_masks))
            else f"Pruning found nothing below an importance of {edit.threshold:g}. Sparsify first."
        )

    def symbolify_edges(self, edit: edits.Symbolify) -> None:
        """Fix edges in rounds, refitting the remaining learned edges after each round."""
        learned_edges = self.network.find_edges(LEARNED)
        if len(learned_edges) > MAX_SYMBOLIC_EDGES:
            raise EditError(f"takes at most {MAX_SYMBOLIC_EDGES:,} edges. Sparsify and prune first")
        for rounds_left in range(SYMBOLIFY_ROUNDS, 0, -1):
            matches = self._match_edges(
                self.network.find_edges(LEARNED), edit.functions, edit.min_r2
            )
            if not matches or self.progress.stop_reason == "canceled":
                break
            ranked_edges = sorted(matches, key=lambda edge_index: matches[edge_index][0].cost)
            for edge_index in ranked_edges[: math.ceil(len(matches) / rounds_left)]:
                self._fix_first_valid(edge_index, matches[edge_index][:4])
            self._train_network(REFIT_STEPS, "symbolify")
        remaining_edges = self.network.find_edges(LEARNED)
        self._try_replacements(
            [edge_index for edge_index in learned_edges if edge_index not in remaining_edges],
            edit.functions,
        )
        self._train_network(None, "refit")
        self._remove_negligible_edges()
        if remaining_edges := self.network.find_edges(LEARNED):
            self.notices.append(
                f"{len(remaining_edges)} edge(s) stay learned, since no function matches them "
                f"with an R2 of {edit.min_r2:g}. "
                'For a formula, lower "min_r2", or fix or remove them.'
            )

    def fix_edge(self, edit: edits.FixEdge) -> None:
        edge_index = self._locate_edge(edit)
        if not self._fix_first_valid(
            edge_index, self._match_edges([edge_index], [edit.function]).get(edge_index, [])
        ):
            raise EditError(
                f"finds no {edit.function} that follows this edge and is defined on all the data. "
                "If the edge is constant or removed, free it and retrain first"
            )

    def free_edge(self, edit: edits.FreeEdge) -> None:
        layer_index, source, target = self._locate_edge(edit)
        self.network.layers[layer_index].free_edge(
            source, target, self.network.compute_layer_inputs(layer_index)
        )

    def remove_edge(self, edit: edits.RemoveEdge) -> None:
        layer = self.network.layers[edit.layer - 1]
        self._remove_edges(
            layer,
            (layer.original_inputs == edit.source)[:, None] & (layer.original_sums == edit.target),
        )

    def remove_node(self, edit: edits.RemoveNode) -> None:
        next_layer = self.network.layers[edit.layer]
        self._remove_edges(next_layer, (next_layer.original_inputs == edit.node)[:, None])

    def remove_input(self, edit: edits.RemoveInput) -> None:
        first_layer = self.network.layers[0]
        self._remove_edges(
            first_layer,
            np.isin(first_layer.original_inputs, self.column_inputs[edit.column])[:, None],
        )

    def widen_layer(self, edit: edits.Widen) -> None:
        widen_layer(self.network, edit.layer - 1, edit.nodes, edit.products, self.generator)

    def extend_grid(self, edit: edits.ExtendGrid) -> None:
        self.network.extend_grid(edit.grid)

    def retrain_network(self, edit: edits.Retrain) -> None:
        with self.progress.limit_budget(edit.steps):
            self._train_network(None, "retrain")

    def _apply_edit(self, edit: edits.Edit) -> None:
        match edit:
            case edits.Sparsify():
                self.sparsify_network(edit)
            case edits.Prune():
                self.prune_network(edit)
            case edits.Symbolify():
                self.symbolify_edges(edit)
            case edits.FixEdge():
                self.fix_edge(edit)
            case edits.FreeEdge():
                self.free_edge(edit)
            case edits.RemoveEdge():
                self.remove_edge(edit)
            case edits.RemoveNode():
                self.remove_node(edit)
            case edits.RemoveInput():
                self.remove_input(edit)
            case edits.Widen():
                self.widen_layer(edit)
            case edits.ExtendGrid():
                self.extend_grid(edit)
            case edits.Retrain():
                self.retrain_network(edit)
            case _:
                assert_never(edit)

    def _try_replacements(
        self, fixed_edges: Sequence[EdgeIndex], functions: Sequence[str] | None
    ) -> None:
        """Try other functions on edges that were matched before their neighbours had converged.

        A simpler function is accepted if the error rises by at most 2%, and any other if it falls
        by at least 30%.
        """

        def is_simpler(candidate: Match, edge_index: EdgeIndex) -> bool:
            return get_complexity(candidate.function) < get_complexity(
                self.network.get_edge_type(edge_index)
            )

        attempted = {
            (edge_index, self.network.get_edge_type(edge_index)) for edge_index in fixed_edges
        }
        error = self._compute_error()
        matches = self._match_edges(fixed_edges, functions, min_r2=0.95)
        for _ in range(MAX_REPLACEMENT_ATTEMPTS):
            candidates = [
                (match.cost, edge_index, match)
                for edge_index, edge_matches in matches.items()
                for match in edge_matches[:4]
                if (edge_index, match.function) not in attempted
                and (error > ROUNDING_ERROR or is_simpler(match, edge_index))
            ]
            if not candidates or self.progress.stop_reason:
                return
            _, edge_index, candidate = min(candidates)
            attempted.add((edge_index, candidate.function))
            max_error = (
                1.02 * error + ROUNDING_ERROR if is_simpler(candidate, edge_index) else 0.7 * error
            )
            snapshot = self._take_snapshot()
            if self._fix_first_valid(edge_index, [candidate]):
                self._train_network(REFIT_STEPS // 2, "symbolify")
                if (new_error := self._compute_error()) <= max_error:
                    error = new_error
                    matches = self._match_edges(fixed_edges, functions, min_r2=0.95)
                else:
                    self._restore_snapshot(snapshot)

    def _remove_negligible_edges(self) -> None:
        """Remove edges that only compensated for the errors of edges that are now exact."""
        snapshot, error = self._take_snapshot(), self._compute_error()
        masks = self._find_weak_edges(
            min(0.1 * error, NEGLIGIBLE_ERROR) + 100 * ROUNDING_ERROR, ["edges"]
        )
        if any(map(np.any, masks)):
            self.network.remove_edges(masks, tolerance=0)
            self._train_network(REFIT_STEPS, "refit")
            if not self._compute_error() <= 1.02 * error + ROUNDING_ERROR:
                self._restore_snapshot(snapshot)

    def _train_network(self, steps: int | None, stage: str, penalty: Penalty | None = None) -> None:
        """Train, and roll back if a fixed edge's argument leaves its function's domain."""
        snapshot, network = self._take_snapshot(), self.network.build_network()
        if len(network.weights):
            self.network.set_weights(self.trainer.train_network(network, steps, stage, penalty))
        if not self._is_defined():
            self._restore_snapshot(snapshot)

    def _compute_error(self) -> float:
        return self.trainer.compute_error(self.network.build_network())

    def _is_defined(self) -> bool:
        """Return whether all outputs are finite.

        Learned and linear edges are defined everywhere.
        """
        if all(
            set(layer.edge_types.flat) <= {LEARNED, REMOVED, "linear"}
            for layer in self.network.layers
        ):
            return True
        return bool(self.network.build_network().evaluate(self.trainer.x).isfinite().all())

    def _take_snapshot(self) -> tuple[EditableNetwork, EditTrainer]:
        return self.network.copy(), copy.copy(self.trainer)

    def _restore_snapshot(self, snapshot: tuple[EditableNetwork, EditTrainer]) -> None:
        self.network, self.trainer = snapshot[0].copy(), copy.copy(snapshot[1])

    def _remove_edges(self, layer: EditableLayer, edges: Mask) -> None:
        masks = zip(self.network.layers, self.network.make_empty_masks(), strict=True)
        self.network.remove_edges(
            [mask | edges if other is layer else mask for other, mask in masks]
        )

    def _find_weak_edges(self, threshold: float, parts: Sequence[str]) -> list[Mask]:
        masks = self.network.make_empty_masks()
        for layer_index, attribution in enumerate(
            compute_attribution(self.network.build_network(), self.network.x)
        ):
            if "edges" in parts:
                masks[layer_index] |= (attribution.edge_importance < threshold).cpu().numpy()
            if ("nodes" if layer_index else "inputs") in parts:
                masks[layer_index] |= (
                    (attribution.input_importance < threshold).cpu().numpy()[:, None]
                )
            masks[layer_index] &= self.network.layers[layer_index].active_mask
        return masks

    def _locate_edge(self, edit: edits.EdgeEdit) -> EdgeIndex:
        layer = self.network.layers[edit.layer - 1]
        sources, sums = layer.original_inputs.tolist(), layer.original_sums.tolist()
        if edit.source not in sources or edit.target not in sums:
            raise EditError("names an edge of a node that an earlier edit removed")
        return edit.layer - 1, sources.index(edit.source), sums.index(edit.target)

    def _match_edges(
        self,
        edge_indices: Sequence[EdgeIndex],
        functions: Sequence[str] | None,
        min_r2: float = -math.inf,
    ) -> dict[EdgeIndex, list[Match]]:
        """Return the matches of each edge, best first. Edges without a match are omitted."""
        if not edge_indices:
            return {}
        layer_points = [
            sample_points(item.quantiles)
            for item in compute_attribution(self.network.build_network(), self.network.x)
        ]
        layer_curves = [
            layer.compute_edges(x)
            for layer, x in zip(self.network.layers, layer_points, strict=True)
        ]
        x = torch.stack(
            [layer_points[layer_index][:, source] for layer_index, source, _ in edge_indices]
        )
        y = torch.stack(
            [
                layer_curves[layer_index][:, source, target]
                for layer_index, source, target in edge_indices
            ]
        )
        filtered_matches = (
            [item for item in matches if item.r2 >= min_r2]
            for matches in match_functions(x, y, functions)
        )
        return {
            edge_index: matches
            for edge_index, matches in zip(edge_indices, filtered_matches, strict=True)
            if matches
        }

    def _fix_first_valid(self, edge_index: EdgeIndex, candidates: Sequence[Match]) -> bool:
        """Fix an edge to the first candidate that leaves the network defined on every row."""
        (layer_index, source, target), snapshot = edge_index, self._take_snapshot()
        for candidate in candidates:
            self.network.layers[layer_index].fix_edge(
                source, target, candidate.function, candidate.constants
            )
            if self._is_defined():
                return True
            self._restore_snapshot(snapshot)
        return False
