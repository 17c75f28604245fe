"""Leases: which replica of a service drives which rows.

A row is leased to the replica that wrote it first, for as long as that replica renews its one
heartbeat. So a lease costs nothing per row, and a job stays with the replica that follows it.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
import structlog

from moorage_kit.database import Database, Tx
from moorage_kit.errors import describe
from moorage_kit.rows import Rows

_log = structlog.get_logger()

_LEFT = "replica left"
# Rows are taken over in batches, so that the replicas that remain share them.
_BATCH = 200
_BEATS_PER_LEASE = 3
# A replica that was paused past its lease can write a row and die before its next beat.
_BEATS_PER_ORPHAN_CHECK = 10


def replicas_table(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "replicas",
        metadata,
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("alive_until", sa.Double, nullable=False),
    )


_replicas = replicas_table(sa.MetaData())
# The database's clock, so that the replicas' clocks need not agree.
_NOW = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)


class Replica:
    def __init__(self, db: Database, tables: Sequence[Rows[Any]], lease_s: float) -> None:
        self._db = db
        self._tables = tables
        self._lease_s = lease_s

    async def join(self) -> None:
        if self._db.shared:
            await self._db.write(self._beat)
        await self._adopt_orphans()

    async def stay(self) -> None:
        """Renews this replica's leases and takes over those that lapse, until cancelled."""
        if not self._db.shared:
            return
        vacancy = asyncio.Event()
        with self._db.hints.listening(_LEFT, None, lambda _: vacancy.set()):
            beats = 0
            while True:
                beats += 1
                try:
                    await self._db.write(self._beat)
                    if vacancy.is_set() or beats % _BEATS_PER_ORPHAN_CHECK == 0:
                        vacancy.clear()
                        await self._adopt_orphans()
                    await asyncio.wait_for(vacancy.wait(), self._lease_s / _BEATS_PER_LEASE)
                except TimeoutError:
                    continue
                except Exception as error:
                    _log.warning("cannot renew leases", error=describe(error))
                    vacancy.set()
                    await asyncio.sleep(self._lease_s / _BEATS_PER_LEASE)

    async def leave(self) -> None:
        """Hands this replica's rows over at once."""
        if self._db.shared:
            await self._db.write(lambda tx: _remove(tx, _replicas.c.id == tx.replica_id))

    def _beat(self, tx: Tx) -> None:
        renewal = sa.update(_replicas).where(_replicas.c.id == tx.replica_id)
        if not tx.execute(renewal.values(alive_until=_NOW + self._lease_s)).rowcount:
            tx.execute(
                sa.insert(_replicas).values(id=tx.replica_id, alive_until=_NOW + self._lease_s)
            )
        lapsed = sa.select(_replicas.c.id).where(_replicas.c.alive_until < _NOW)
        _remove(tx, _replicas.c.id.in_(lapsed.with_for_update(skip_locked=True)))

    async def _adopt_orphans(self) -> None:
        for rows in self._tables:
            while await self._db.write(lambda tx, rows=rows: _adopt(tx, rows)) == _BATCH:  # type: ignore[misc]
                pass


def _remove(tx: Tx, which: sa.ColumnElement[bool]) -> None:
    for key in tx.execute(sa.delete(_replicas).where(which).returning(_replicas.c.id)).scalars():
        tx.announce(_LEFT, key)


def _adopt(tx: Tx, rows: Rows[Any]) -> int:
    # On SQLite no replica is ever listed: the server's lock file says that any other has gone.
    orphans = (
        sa.select(rows.c.id)
        .where(rows.unfinished, rows.c.owner != tx.replica_id)
        .where(rows.c.owner.not_in(sa.select(_replicas.c.id)))
        .limit(_BATCH)
        .with_for_update(skip_locked=True)
    )
    takeover = (
        sa.update(rows.table)
        .where(rows.c.id.in_(orphans))
        .values(owner=tx.replica_id, version=rows.c.version + 1)
    )
    keys = tx.execute(takeover.returning(rows.c.id)).scalars().all()
    for key in keys:
        rows.wake(tx, key)
    return len(keys)
