"""DeepXDE and jaxkan on Burgers' equation, until they reach an error or a time limit.

Only training counts as their time: not imports, compilation or the checks of their error.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from benchmarks.pdes.problems import PROBLEMS

VISCOSITY = 0.01 / np.pi
INTERIOR_POINTS, BOUNDARY_POINTS, INITIAL_POINTS = 2540, 80, 160
ADAM_STEPS, LEARNING_RATE = 15_000, 1e-3
CHECK_STEPS = 100


@dataclass
class Monitor:
    test: pd.DataFrame
    target_error: float
    max_seconds: float
    seconds: float = 0.0
    best_error: float = math.inf
    start_time: float | None = field(default=None, init=False)

    def check_stop(self, predict: Callable[[np.ndarray], np.ndarray]) -> bool:
        """`predict` maps rows of (x, t) to u. The first call starts the clock."""
        if self.start_time is not None:
            self.seconds += time.process_time() - self.start_time
        predicted = np.asarray(predict(self.test[["x", "t"]].to_numpy())).ravel()
        error = PROBLEMS["burgers"].compute_error(self.test, {"u": predicted})
        self.best_error, self.start_time = min(self.best_error, error), time.process_time()
        return self.best_error <= self.target_error or self.seconds >= self.max_seconds


def train_deepxde(monitor: Monitor, seed: int) -> None:
    """A [2, 20, 20, 20, 1] tanh network, with Adam and then L-BFGS."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    def compute_residual(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, i=0, j=axis) for axis in (0, 1))
        return u_t + u * u_x - VISCOSITY * dde.grad.hessian(u, x, i=0, j=0)

    class Stopper(dde.callbacks.Callback):
        def on_epoch_end(self):
            if self.model.opt_name != "adam" or self.model.train_state.step % CHECK_STEPS == 1:
                self.model.stop_training = monitor.check_stop(self.model.predict)

    dde.config.set_random_seed(seed)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, on_boundary: on_boundary),
        dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, on_initial: on_initial),
    ]
    data = dde.data.TimePDE(
        domain, compute_residual, conditions, INTERIOR_POINTS, BOUNDARY_POINTS, INITIAL_POINTS
    )
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=LEARNING_RATE, verbose=0)
    model.train(ADAM_STEPS, callbacks=[Stopper()], verbose=0)
    if not model.stop_training:
        model.compile("L-BFGS", verbose=0)
        model.train(callbacks=[Stopper()], verbose=0)


def train_jaxkan(monitor: Monitor, seed: int) -> None:
    """A [2, 8, 8, 1] Chebyshev KAN of degree 5, with Adam in one compiled step."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx
    from jaxkan.models.KAN import KAN

    graph, weights, rest = nnx.split(
        KAN([2, 8, 8, 1], "chebyshev", {"D": 5, "flavor": "exact"}, seed), nnx.Param, ...
    )
    rng = np.random.default_rng(seed)
    interior = jnp.array(rng.uniform([-1, 0], [1, 1], (INTERIOR_POINTS, 2)))
    faces = np.c_[rng.choice([-1, 1], BOUNDARY_POINTS), rng.uniform(0, 1, BOUNDARY_POINTS)]
    initial = np.c_[np.linspace(-1, 1, INITIAL_POINTS), np.zeros(INITIAL_POINTS)]
    optimizer = optax.adam(LEARNING_RATE)

    @jax.jit
    def predict(weights, points):
        return nnx.merge(graph, weights, rest)(points)[:, 0]

    def compute_loss(weights):
        along_x, along_t = (jnp.zeros_like(interior).at[:, axis].set(1) for axis in (0, 1))

        def differentiate(points, direction):
            return jax.jvp(lambda each: predict(weights, each), (points,), (direction,))

        (u, u_x), (_, u_xx) = jax.jvp(lambda x: differentiate(x, along_x), (interior,), (along_x,))
        residuals = (
            differentiate(interior, along_t)[1] + u * u_x - VISCOSITY * u_xx,
            predict(weights, faces),
            predict(weights, initial) + np.sin(np.pi * initial[:, 0]),
        )
        return sum(jnp.mean(each**2) for each in residuals)

    @jax.jit
    def take_step(weights, state):
        updates, state = optimizer.update(jax.grad(compute_loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    weights, state = take_step(weights, optimizer.init(weights))
    while not monitor.check_stop(lambda points, weights=weights: predict(weights, points)):
        for _ in range(CHECK_STEPS):
            weights, state = take_step(weights, state)
        jax.block_until_ready(weights)


PEERS = {"deepxde": train_deepxde, "jaxkan": train_jaxkan}
