"""What every worker does each second, so that no run depends on one worker or one message."""

import logging

from kan_store import attempts, workers
from kan_store.database import database_time
from kan_store.queue import QUEUES
from kan_store.store import Store
from kan_store.tables import Run, Worker

log = logging.getLogger(__name__)


def send_heartbeat(store: Store, worker: Worker) -> bool:
    """Renew the lease of `worker` and requeue expired runs. Return whether runs are queued for it.

    Nothing here waits for a row lock, because the process that holds it may be frozen.
    """
    store.database.end_stalled_transactions()
    with store.database.write() as session:
        # `merge` inserts the row again if it was deleted while this worker was frozen.
        session.merge(worker).lease = database_time() + store.settings.lease_seconds
        workers.delete_expired_workers(session)
        expired_runs = attempts.reap_expired_leases(session, store.settings.max_crashes)
        if not workers.get_live_devices(session).issuperset(QUEUES):
            attempts.reassign_auto_runs(session, worker.device)
        queued_ids = attempts.select_queued_runs(worker.device).with_only_columns(Run.id)
        next_run_id = session.scalar(queued_ids.limit(1))
    for run in expired_runs:
        log.warning("lease expired", extra={"run_id": run.id, "status": run.status})
    return next_run_id is not None
