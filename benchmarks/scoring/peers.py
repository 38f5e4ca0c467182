"""Other libraries as learners, with fixed settings. Optional ones are imported on first use."""

import contextlib
import io
import itertools

import numpy as np
import pandas as pd
import torch
from scipy.integrate import odeint
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


class SklearnLearner:
    """An estimator on one-hot encoded, imputed and standardized columns."""

    def __init__(self, estimator):
        self.estimator = estimator

    def fit_regression(self, frame, target):
        inputs = pd.get_dummies(frame.drop(columns=target))
        pipeline = make_pipeline(SimpleImputer(), StandardScaler(), clone(self.estimator))
        model = TransformedTargetRegressor(pipeline, transformer=StandardScaler())
        model.fit(inputs, frame[target])
        return lambda rows: model.predict(
            pd.get_dummies(rows).reindex(columns=inputs.columns, fill_value=0)
        )


class TunedGaussianProcess(GaussianProcessRegressor):
    """One Matérn length scale for each input, tuned on 1,000 rows. The fit uses all rows."""

    def fit(self, x, y):
        matern = kernels.Matern(np.full(x.shape[1], 3.0), nu=1.5)
        tuned = GaussianProcessRegressor(1.0 * matern + kernels.WhiteKernel(0.1))
        self.kernel, self.optimizer = tuned.fit(x[:1000], y[:1000]).kernel_, None
        return super().fit(x, y)


def train_pykan(x, y):
    """pykan's tutorial recipe in speed mode: L-BFGS on [inputs, 5, 1], on grids 3, 5, 10 and 20.

    Args:
        x: Float64 inputs in [-1, 1], with shape (rows, inputs).
        y: Standardized targets, with shape (rows, 1).
    """
    from kan import KAN

    torch.set_default_dtype(torch.float64)
    dataset = {"train_input": x, "train_label": y, "test_input": x[:10], "test_label": y[:10]}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = KAN([x.shape[1], 5, 1], grid=3, seed=0, auto_save=False)
        for next_grid in (5, 10, 20, None):
            model.speed().fit(dataset, opt="LBFGS", steps=50)
            if next_grid:
                model.save_act = True
                model(x)
                model = model.refine(next_grid)
    return model


class PykanLearner:
    def fit_regression(self, frame, target):
        inputs, mean, std = frame.drop(columns=target), frame[target].mean(), frame[target].std()

        def scale_inputs(rows):
            scaled = (rows - inputs.min()) / (inputs.max() - inputs.min()) * 2 - 1
            return torch.tensor(scaled.to_numpy())

        targets = torch.tensor(((frame[[target]] - mean) / std).to_numpy())
        model = train_pykan(scale_inputs(inputs), targets)
        return lambda rows: model(scale_inputs(rows)).detach().numpy()[:, 0] * std + mean


class OperonLearner:
    """Genetic programming with fitted constants, for five seconds on one thread."""

    def find_formula(self, frame, target):
        """Return the shortest formula on the Pareto front that is within 10% of the best MSE."""
        from pyoperon.sklearn import SymbolicRegressor

        inputs, targets = frame.drop(columns=target), np.array(frame[target], dtype=np.float32)
        model = SymbolicRegressor(
            allowed_symbols="add,sub,mul,div,constant,variable,exp,log,sin,cos,sqrt,square,tanh",
            objectives=["r2", "length"],
            optimizer_iterations=5,
            max_length=25,
            max_time=5,
            max_evaluations=10**8,
            uncertainty=[0.01 * float(targets.std())],
            epsilon=1e-9,
            random_state=0,
        ).fit(np.array(inputs, dtype=np.float32, order="F"), targets)
        front = [entry for entry in model.pareto_front_ if np.isfinite(entry["mean_squared_error"])]
        max_mse = 1.1 * min(entry["mean_squared_error"] for entry in front) + 1e-11 * targets.var()
        candidates = [entry for entry in front if entry["mean_squared_error"] <= max_mse]
        shortest = min(candidates, key=lambda entry: entry["length"])
        return model.get_model_string(shortest["tree"], 12, list(inputs)).replace("^", "**")


def build_sindy_simulator(powers, has_fourier_terms, coefficients):
    def compute_rates(state, _):
        terms = np.prod(state**powers, axis=1)
        if has_fourier_terms:
            terms = np.concatenate([terms, np.column_stack([np.sin(state), np.cos(state)]).ravel()])
        return coefficients @ terms

    def simulate(initial_state, times):
        states, info = odeint(compute_rates, initial_state, times, full_output=True, mxstep=300)
        succeeded = info["message"] == "Integration successful." and np.isfinite(states).all()
        return states if succeeded else None

    return simulate


class SindyLearner:
    """Tries 48 settings, and keeps the one whose simulation of the data has the lowest BIC."""

    def fit_dynamics(self, frame, states, **_):
        import pysindy

        groups = [group for _, group in frame.groupby("series")] if "series" in frame else [frame]
        times = [group.t.to_numpy() for group in groups]
        paths, observed = [group[states].to_numpy() for group in groups], frame[states].to_numpy()
        differentiators = (
            pysindy.FiniteDifference(order=6),
            pysindy.SmoothedFiniteDifference(smoother_kws={"window_length": 15}),
        )
        grid = itertools.product((1, 2, 3), (False, True), (0.001, 0.02, 0.1, 0.3), differentiators)
        candidates = []
        for degree, has_fourier_terms, threshold, differentiator in grid:
            polynomials = pysindy.PolynomialLibrary(degree)
            library = polynomials + pysindy.FourierLibrary() if has_fourier_terms else polynomials
            model = pysindy.SINDy(pysindy.STLSQ(threshold, alpha=1e-5), library, differentiator)
            coefficients = model.fit(paths, times).coefficients()
            powers = polynomials.fit(observed).powers_
            simulate = build_sindy_simulator(powers, has_fourier_terms, coefficients)
            simulated = [simulate(path[0], t) for path, t in zip(paths, times, strict=True)]
            mse = np.inf
            if all(path is not None for path in simulated):
                mse = np.mean((np.vstack(simulated) - observed) ** 2) + 1e-12
            penalty = np.count_nonzero(coefficients) * np.log(observed.size)
            candidates.append((observed.size * np.log(mse) + penalty, simulate))
        return min(candidates, key=lambda candidate: candidate[0])[1]


PEERS = {
    "boosting": SklearnLearner(HistGradientBoostingRegressor(max_iter=500, random_state=0)),
    "trees": SklearnLearner(ExtraTreesRegressor(200, random_state=0)),
    "mlp": SklearnLearner(
        MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=500, tol=1e-6, random_state=0)
    ),
    "gaussian": SklearnLearner(TunedGaussianProcess()),
    "pykan": PykanLearner(),
    "operon": OperonLearner(),
    "sindy": SindyLearner(),
}
