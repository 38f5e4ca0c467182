"""An LRU cache of loaded models. Models are immutable; only the names that refer to them expire."""

import gc
import importlib
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

import anyio
import anyio.to_thread
from fastapi import Depends, Request
from sqlalchemy import select

import kan_engine
from kan_engine.spec.base import InputError
from kan_store.blobs import Blobs, StorageError
from kan_store.database import TRANSIENT_ERRORS
from kan_store.store import Store
from kan_store.tables import Model
from service.context import Context, ModelSummary, get_context
from service.predicting import predict_missing_row

if TYPE_CHECKING:
    from kan_engine.models.base import Model as EngineModel

MAX_MODELS = 256
MAX_BYTES = 512 * 2**20
MAX_INLINE_MODEL_BYTES = 4 * 2**20
"""A larger model is loaded only in job processes."""
NAME_CACHE_SECONDS = 1.0
"""How long another API process may go on serving a deleted model, or an alias's old one."""
LOOKUP_THREADS = 4


class LoadedModel(NamedTuple):
    id: str
    bytes: int
    model: EngineModel


class ModelCache:
    """Keeps up to `max_models` models whose files total up to `max_bytes`."""

    def __init__(self, max_models: int = MAX_MODELS, max_bytes: int = MAX_BYTES) -> None:
        self._max_models, self._max_bytes = max_models, max_bytes
        self._models: OrderedDict[str, LoadedModel] = OrderedDict()
        self._summaries: dict[tuple[str, str], ModelSummary] = {}
        self._expiry = 0.0
        self._update_lock, self._load_lock = threading.Lock(), threading.Lock()
        self._lookup_limiter = anyio.CapacityLimiter(LOOKUP_THREADS)
        self._load_limiter = anyio.CapacityLimiter(1)

    async def resolve_name(self, ctx: Context, name: str) -> ModelSummary:
        """Return the workspace's model with this id or alias, or raise 404."""
        if time.monotonic() > self._expiry:
            self.invalidate_names()
        # If the names are invalidated during the query, its result goes to the old dictionary.
        summaries, key = self._summaries, (ctx.workspace_id, name)
        if key not in summaries:
            summaries[key] = await anyio.to_thread.run_sync(
                lambda: ModelSummary.from_row(ctx.get(Model, name)), limiter=self._lookup_limiter
            )
        return summaries[key]

    def invalidate_names(self) -> None:
        """Call this after deleting a model or changing an alias."""
        self._summaries, self._expiry = {}, time.monotonic() + NAME_CACHE_SECONDS

    async def get_model(self, blobs: Blobs, summary: ModelSummary) -> LoadedModel:
        return self._get_cached(summary.id) or await anyio.to_thread.run_sync(
            self.load_model, blobs, summary, limiter=self._load_limiter
        )

    def load_model(self, blobs: Blobs, summary: ModelSummary) -> LoadedModel:
        """Return the cached model, or read it from storage. This blocks."""
        with self._load_lock:
            if loaded := self._get_cached(summary.id):
                return loaded
            model = deserialize_model(blobs.get(summary.blob))
            if not self._models:
                gc.freeze()  # The engine has just been imported, and collecting it would stall.
            self._insert(loaded := LoadedModel(summary.id, summary.bytes, model))
            return loaded

    def preload(self, store: Store) -> None:
        """Load the newest small model, and with `warm_up`, import the engine even without one."""
        if store.settings.warm_up:
            importlib.import_module("kan_engine.models.loading")
            gc.freeze()
        query = select(Model).where(Model.bytes <= MAX_INLINE_MODEL_BYTES).order_by(Model.id.desc())
        with suppress(StorageError, InputError, *TRANSIENT_ERRORS):
            with store.database.read() as session:
                row = session.scalar(query.limit(1))
            if row:
                self.load_model(store.blobs, ModelSummary.from_row(row))

    def _get_cached(self, model_id: str) -> LoadedModel | None:
        with self._update_lock:
            if loaded := self._models.get(model_id):
                self._models.move_to_end(model_id)
            return loaded

    def _insert(self, loaded: LoadedModel) -> None:
        with self._update_lock:
            self._models[loaded.id] = loaded
            while len(self._models) > 1 and (
                len(self._models) > self._max_models
                or sum(cached.bytes for cached in self._models.values()) > self._max_bytes
            ):
                self._models.popitem(last=False)


def deserialize_model(content: bytes) -> EngineModel:
    """Open a model file and predict once, which loads the compiled kernels off the event loop."""
    model: EngineModel = kan_engine.load_model(content)
    if model.inference_method == "predict":
        predict_missing_row(model)
    return model


def get_model_cache(request: Request) -> ModelCache:
    return request.app.state.models


async def resolve_model(request: Request) -> ModelSummary:
    """Resolve the path's `model_id` once for the request, also if it is forwarded."""
    ctx = get_context(request)
    if ctx.model is None:
        name = request.path_params["model_id"]
        ctx.model = await get_model_cache(request).resolve_name(ctx, name)
    return ctx.model


async def load_requested_model(request: Request) -> LoadedModel:
    summary = await resolve_model(request)
    return await get_model_cache(request).get_model(get_context(request).store.blobs, summary)


async def _load_path_model(model_id: str, request: Request) -> LoadedModel:
    return await load_requested_model(request)


RequestedModel = Annotated[LoadedModel, Depends(_load_path_model)]
