# docker build --target cpu .    or    docker build --target cuda .
FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 \
    UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
RUN pip install --only-binary :all: uv \
    && useradd --create-home --uid 10001 kansmith \
    && install --directory --owner kansmith --mode 700 /data
# The database and files go in the volume. The compiled kernels belong to the image.
ENV KANSMITH_HOME=/data NUMBA_CACHE_DIR=/home/kansmith/.cache/numba
VOLUME /data
EXPOSE 8000

# A stage of its own, so that a change to the source does not reinstall the dependencies.
FROM base AS lock
WORKDIR /lock
COPY pyproject.toml uv.lock ./
RUN uv export --quiet --frozen --no-emit-project --no-hashes --output-file constraints.txt

FROM base AS wheel
COPY . /src
RUN uv build --wheel --out-dir /wheel /src

# PyPI's PyTorch for Linux brings the CUDA libraries; the host supplies only the driver.
FROM base AS cuda
# Triton compiles its launcher at run time. The base image has Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=lock,source=/lock,target=/lock \
    uv pip install --no-build -r /lock/pyproject.toml -c /lock/constraints.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --no-deps /wheel/*.whl
USER kansmith
RUN python -c "from kan_engine.warmup import compile_cpu_kernels; compile_cpu_kernels()"
CMD ["kansmith", "serve", "--host", "0.0.0.0", "--port", "8000", "--gpus", "0"]

FROM base AS cpu
RUN --mount=from=lock,source=/lock,target=/lock \
    uv pip install --no-build -r /lock/pyproject.toml -c /lock/constraints.txt --torch-backend cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --no-deps /wheel/*.whl
USER kansmith
# Compile the kernels now, so that a new container does not.
RUN python -c "from kan_engine.warmup import compile_cpu_kernels; compile_cpu_kernels()"
CMD ["kansmith", "serve", "--host", "0.0.0.0", "--port", "8000"]
