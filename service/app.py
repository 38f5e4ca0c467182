"""Build the FastAPI application."""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from kan_store.store import Store
from service import dashboard, openapi, problems, sign_in
from service.auth import Authenticator
from service.jobs.channel import WarmUp
from service.jobs.runner import JobRunner
from service.middleware import RequestMiddleware
from service.model_cache import ModelCache
from service.monitoring import Monitor
from service.routes import (
    aliases,
    comparisons,
    datasets,
    edges,
    formulas,
    health,
    keys,
    mlflow,
    models,
    open_inference,
    operator_plots,
    optimizations,
    parameter_counts,
    pde_plots,
    plots,
    predictions,
    previews,
    reports,
    runs,
    scores,
    simulations,
    workers,
)
from service.watcher import RunWatcher

# Routes are tried in this order, so the busiest come first.
ROUTERS = [
    predictions.router,
    optimizations.router,
    simulations.router,
    runs.router,
    datasets.router,
    models.router,
    formulas.router,
    edges.router,
    plots.router,
    reports.router,
    scores.router,
    operator_plots.router,
    pde_plots.router,
    aliases.router,
    mlflow.router,
    open_inference.router,
    comparisons.router,
    parameter_counts.router,
    workers.router,
    keys.router,
    previews.router,
    sign_in.router,
    sign_in.public_router,
    dashboard.router,
    health.router,
]


@asynccontextmanager
async def _preload_models(app: FastAPI) -> AsyncIterator[None]:
    """Start one job process, and load the engine if there is a model, while serving requests."""
    store, loop = app.state.store, asyncio.get_running_loop()

    def preload_models() -> None:
        app.state.models.preload(store)
        if store.settings.warm_up and not loop.is_closed():
            asyncio.run_coroutine_threadsafe(app.state.jobs.pool.run_job(WarmUp()), loop)

    threading.Thread(target=preload_models).start()
    yield


def create_app(store: Store) -> FastAPI:
    # The reference page shares an origin with the dashboard's key, so it runs no outside script.
    app = FastAPIOffline(
        title="Kansmith",
        version=version("kansmith"),
        summary="Small, accurate, readable models from tables and trajectories.",
        lifespan=_preload_models,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store = store
    app.state.authenticator = authenticator = Authenticator(store.database)
    app.state.monitor = monitor = Monitor(store.database)
    app.state.models = ModelCache()
    app.state.watcher = RunWatcher(store.database)
    app.state.jobs = JobRunner(store.settings)
    app.state.stream_counts = Counter[str]()
    app.add_middleware(RequestMiddleware, store=store, authenticator=authenticator, monitor=monitor)
    problems.install_handlers(app)
    for router in ROUTERS:
        app.include_router(router)
    generate_openapi = app.openapi
    app.openapi = cache(  # type: ignore[method-assign]
        lambda: openapi.complete_document(generate_openapi(), [mlflow.Invocation])
    )
    return app
