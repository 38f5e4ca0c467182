"""The scikit-learn regressor and classifier."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)

from kan_engine.estimators import KANClassifier, KANRegressor

SMALL = {"network": {"grid": 3, "layers": [{"kind": "add"}]}, "training": {"max_steps": 10}}


@pytest.mark.parametrize("estimator_class", [KANRegressor, KANClassifier])
@pytest.mark.slow
def test_scikit_learn_estimator_checks(estimator_class):
    results = check_estimator(estimator_class(**SMALL), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50
    check_dataframe_column_names_consistency(estimator_class.__name__, estimator_class(**SMALL))


def test_frame_with_categories_missing_values_and_column_named_y():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"y": rng.uniform(-1, 1, 200), "colour": rng.choice(["red", "blue"], 200)},
        index=rng.permutation(200),
    )
    target = 2 * frame["y"] + 5 * (frame["colour"] == "red")
    regressor = pickle.loads(pickle.dumps(KANRegressor(**SMALL).fit(frame, target)))
    query = pd.DataFrame({"y": [0.5, 0.5, np.nan], "colour": ["red", "blue", "blue"]})
    assert regressor.predict(query) == pytest.approx([6, 1, 0], abs=0.3)


def test_probability_order_with_more_than_ten_classes():
    labels = np.repeat([f"c{n}" for n in range(12)], 10)
    x = pd.DataFrame({"kind": labels})
    classifier = KANClassifier(**SMALL).fit(x, labels)
    assert list(classifier.classes_[classifier.predict_proba(x).argmax(axis=1)]) == list(labels)


def test_grid_search_selects_multiplication_for_product():
    x = np.random.default_rng(0).uniform(-1, 1, (150, 2))
    networks = [{"layers": [{"kind": "lean", "multiplied": n}]} for n in (0, 2)]
    search = GridSearchCV(KANRegressor(training={"max_steps": 40}), {"network": networks}, cv=2)
    search.fit(x, x[:, 0] * x[:, 1])
    assert search.best_params_["network"] == networks[1]
    assert search.best_score_ > 0.9
