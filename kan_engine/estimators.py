"""The engine as a scikit-learn regressor and classifier. They train in this process."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from kan_engine.fitting import fit
from kan_engine.models.loading import load_model


class _KANEstimator(BaseEstimator):
    """Takes arrays, or DataFrames with categories and dates. Inputs may be missing.

    `network`, `training`, `split` and `formula` are those of a run: by default the network is
    chosen from the data. After `fit`, `model_` is the engine's `Model`, with its `card`.
    """

    def __init__(
        self,
        *,
        network: Mapping[str, Any] | None = None,
        training: Mapping[str, Any] | None = None,
        split: Mapping[str, Any] | None = None,
        formula: bool | Mapping[str, Any] = False,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.network = network
        self.training = training
        self.split = split
        self.formula = formula
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model in its own file format, which later versions can open."""
        state = dict(super().__getstate__())
        return state | {"model_": self.model_.to_bytes()} if "model_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        loaded = {"model_": load_model(state["model_"])} if "model_" in state else {}
        super().__setstate__(state | loaded)

    def _prepare_inputs(self, X: Any, **fit_params: Any) -> pd.DataFrame:
        """Return `X` as a frame, with columns `x0`, `x1`, ... if unnamed. Pass `y` when fitting."""
        if not isinstance(X, pd.DataFrame):
            min_rows = 2 if fit_params else 1
            X = check_array(
                X, ensure_all_finite="allow-nan", ensure_min_samples=min_rows, estimator=self
            )
        validate_data(self, X, **fit_params, reset=bool(fit_params), skip_check_array=True)
        default_names = [f"x{index}" for index in range(self.n_features_in_)]
        names = list(getattr(self, "feature_names_in_", default_names))
        return pd.DataFrame(X).set_axis(names, axis="columns").reset_index(drop=True)

    def _fit_model(
        self, inputs: pd.DataFrame, targets: pd.DataFrame, task: Mapping[str, Any]
    ) -> None:
        check_consistent_length(inputs, targets)
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        spec = {
            "task": {"inputs": list(inputs.columns), **task},
            "network": self.network,
            "training": self.training or {},
            "split": self.split or {},
            "formula": self.formula,
            "device": self.device,
            "seed": int(seed),
        }
        self.model_ = fit(inputs.assign(**targets), spec).model

    def _predict_columns(self, X: Any) -> dict[str, NDArray[Any]]:
        check_is_fitted(self, "model_")
        return self.model_.predict(self._prepare_inputs(X)).columns


class KANRegressor(RegressorMixin, _KANEstimator):
    """Predicts one or several numbers."""

    def fit(self, X: Any, y: ArrayLike) -> Self:
        inputs = self._prepare_inputs(X, y=y)
        values = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)
        self._is_1d_target = values.ndim == 1
        prefix = _find_unused_name(inputs)
        self._target_names = (
            [prefix] if self._is_1d_target else [f"{prefix}{n}" for n in range(values.shape[1])]
        )
        targets = pd.DataFrame(values, columns=self._target_names)
        self._fit_model(inputs, targets, {"kind": "regression", "targets": self._target_names})
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        outputs = self._predict_columns(X)
        values = np.column_stack([outputs[name] for name in self._target_names])
        return values[:, 0] if self._is_1d_target else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class KANClassifier(ClassifierMixin, _KANEstimator):
    """Predicts one of `classes_`, with the probability of each."""

    def fit(self, X: Any, y: ArrayLike) -> Self:
        inputs = self._prepare_inputs(X, y=y)
        labels = check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self)
        labels = column_or_1d(labels, warn=True)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        target = _find_unused_name(inputs)
        targets = pd.DataFrame({target: codes})
        self._fit_model(inputs, targets, {"kind": "classification", "target": target})
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        _, *probabilities = self._predict_columns(X).values()
        return np.column_stack(probabilities)

    def predict(self, X: Any) -> NDArray[Any]:
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(axis=1)]


def _find_unused_name(inputs: pd.DataFrame) -> str:
    """Return `y`, with underscores appended until no input's name starts with it."""
    name = "y"
    while any(column.startswith(name) for column in inputs.columns):
        name += "_"
    return name
