"""Every setting of the API and the workers, read from `KANSMITH_*` environment variables."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from kan_store.cores import count_usable_cores

MIB = 2**20
CORES = count_usable_cores()
MAX_BATCH_RUNS = 32


class Settings(BaseSettings):
    """A component without a URL is embedded in `home`."""

    model_config = SettingsConfigDict(
        env_prefix="KANSMITH_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        str_strip_whitespace=True,
    )

    home: Path = Field(default=Path("~/.kansmith"), validate_default=True)
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    storage_url: str | None = Field(default=None, repr=False)
    api_key: SecretStr | None = None
    log_level: str = Field(default="INFO", pattern="^(DEBUG|INFO|WARNING|ERROR)$")

    max_json_bytes: PositiveInt = 4 * MIB
    max_rows_bytes: PositiveInt = 256 * MIB
    max_upload_bytes: PositiveInt = 2048 * MIB
    max_queued_runs: PositiveInt = 10_000
    max_run_seconds: PositiveFloat = 7 * 24 * 3600
    max_requests_per_second: PositiveInt = 10_000
    api_job_slots: PositiveInt = min(max(CORES, 2), 4)

    slots: PositiveInt = min(max(CORES // 2, 1), 4)
    threads: PositiveInt | None = None
    batch_runs: int | None = Field(default=None, ge=1, le=MAX_BATCH_RUNS)
    warm_up: bool = True
    lease_seconds: PositiveFloat = 10
    checkpoint_seconds: PositiveFloat = 30
    max_crashes: PositiveInt = 3
    orphan_seconds: PositiveFloat = 3600
    storage_timeout_seconds: PositiveFloat = 60

    @field_validator("home")
    @classmethod
    def _resolve_home(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    def get_home_path(self, name: str) -> Path:
        """Return a path in `home`, which is created on first use with mode 0700."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.home / name
