"""The Celery app. A message says only that a queue has work; SQL says which run is next."""

import logging
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from celery.loaders.app import AppLoader
from kombu.connection import Connection

from kan_store import embedded_broker
from kan_store.settings import Settings
from kan_store.sqlite_support import check_sqlite_support
from kan_store.tables import Device

log = logging.getLogger(__name__)

TASK = "kansmith.train"
QUEUES: dict[Device, str] = {"cpu": "cpu", "cuda": "gpu"}

_CERTIFICATE_MODES = {"required", "optional", "none", "CERT_REQUIRED", "CERT_OPTIONAL", "CERT_NONE"}


class _IsolatedLoader(AppLoader):
    def read_configuration(self, env: str = "") -> None:
        """Do not import the module that `CELERY_CONFIG_MODULE` names."""


class _IsolatedCelery(Celery):
    """Ignores the `CELERY_*` variables of other applications, which Celery ranks above `conf`."""

    def __init__(self, broker_url: str) -> None:
        super().__init__(
            "kansmith", loader=_IsolatedLoader, backend="disabled", set_as_current=False, fixups=[]
        )
        self._broker_url = broker_url

    def connection_for_read(self, url: str | None = None, **options: Any) -> Connection:
        return super().connection_for_read(url or self._broker_url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Connection:
        return super().connection_for_write(url or self._broker_url, **options)


class Queue:
    def __init__(self, settings: Settings) -> None:
        self._sqlite_file = None
        if settings.broker_url:
            self.celery = _IsolatedCelery(_require_certificate(settings.broker_url))
            self.celery.conf.broker_transport_options = {
                "socket_timeout": 2,
                "socket_connect_timeout": 2,
                "max_retries": 0,
                # An acknowledgement that fails while Redis is down would use up the consumer's
                # prefetch count for good. Without the emulation, acknowledgements are local, and
                # the heartbeat resends lost messages.
                "ack_emulation": False,
            }
        else:
            self._sqlite_file = settings.get_home_path("broker.db")
            check_sqlite_support(self._sqlite_file)
            self.celery = _IsolatedCelery(f"sqlite:///{self._sqlite_file}")
            self.celery.conf.broker_transport = "kan_store.embedded_broker:Transport"
        self.celery.conf.update(
            # Late acknowledgements and no prefetch, so that a busy worker reserves no message.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            task_ignore_result=True,
            task_publish_retry=False,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            worker_enable_remote_control=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
        )

    def notify_workers(self, device: Device, message_count: int = 1) -> None:
        """Send messages to the queue of `device`. If that fails, a heartbeat sends them again."""
        try:
            for _ in range(message_count):
                self.celery.send_task(TASK, queue=QUEUES[device], ignore_result=True)
        except Exception as error:  # Each transport has its own exception classes.
            log.warning("could not reach the broker", extra={"error": type(error).__name__})

    def check_connection(self) -> None:
        """Raise unless the broker responds."""
        with self.celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)

    def declare_queues(self) -> None:
        """Create the embedded broker's tables now, because concurrent creation would fail."""
        if self._sqlite_file:
            embedded_broker.enable_write_ahead_log(self._sqlite_file)
            with self.celery.connection_for_write() as connection:
                for name in QUEUES.values():
                    connection.default_channel.queue_declare(name)

    def delete_delivered_messages(self) -> None:
        if self._sqlite_file:
            embedded_broker.delete_delivered_messages(self._sqlite_file)


def _require_certificate(broker_url: str) -> str:
    """Make a `rediss://` URL verify the server, which kombu does not do by default."""
    url = urlsplit(broker_url)
    if url.scheme != "rediss":
        return broker_url
    query = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"} | dict(parse_qsl(url.query))
    if query["ssl_cert_reqs"] not in _CERTIFICATE_MODES:  # kombu would raise on each connection.
        raise ValueError(
            "ssl_cert_reqs in KANSMITH_BROKER_URL must be required or none, got "
            f"{query['ssl_cert_reqs']!r}."
        )
    return url._replace(query=urlencode(query)).geturl()
