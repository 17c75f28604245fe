"""PostgreSQL through asyncpg. Each service has its own schema, so they may share a database."""

import asyncio
import json
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa
import structlog
from sqlalchemy.ext.asyncio import create_async_engine

from moorage_kit.database import Database, Stale, Tx

T = TypeVar("T")

_log = structlog.get_logger()

_DEADLOCK = "40P01"
# A notification holds 8,000 bytes, and a hint is under 160.
_HINTS_PER_NOTIFICATION = 40
_LISTENER_CHECK_S = 10
_RECONNECT_S = 0.5


class PostgresDatabase(Database):
    shared = True

    def __init__(self, url: str, schema: str) -> None:
        super().__init__()
        self.schema = schema
        given = sa.make_url(url)
        # What libpq and hosted databases call `sslmode`, asyncpg calls `ssl`.
        query = {"ssl" if key == "sslmode" else key: value for key, value in given.query.items()}
        self._engine = create_async_engine(
            given.set(drivername="postgresql+asyncpg", query=query),
            pool_size=8,
            max_overflow=0,
            hide_parameters=True,
            connect_args={
                "command_timeout": 60,
                "server_settings": {
                    "search_path": schema,
                    "application_name": schema,
                    # A replica that stalls inside a transaction must not hold its locks for ever.
                    "idle_in_transaction_session_timeout": "15s",
                },
            },
        )
        self._snapshots = self._engine.execution_options(isolation_level="REPEATABLE READ")

    def _transact_here(self, connection: sa.Connection, work: Callable[[Tx], T]) -> tuple[T, Tx]:
        tx = Tx(connection, self.replica_id)
        result = work(tx)
        hints = list(tx.announced)
        for start in range(0, len(hints), _HINTS_PER_NOTIFICATION):
            payload = json.dumps([self.replica_id, hints[start : start + _HINTS_PER_NOTIFICATION]])
            tx.execute(sa.select(sa.func.pg_notify(self.schema, payload)))
        return result, tx

    async def _transact(self, work: Callable[[Tx], T], *, writing: bool) -> tuple[T, Tx]:
        try:
            async with (self._engine if writing else self._snapshots).begin() as connection:
                return await connection.run_sync(self._transact_here, work)
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) == _DEADLOCK:
                raise Stale from error
            raise

    async def relay_hints(self) -> None:
        while True:
            try:
                await self._listen()
            except Exception as error:
                _log.warning("cannot listen to the database", schema=self.schema, error=str(error))
            await asyncio.sleep(_RECONNECT_S)

    async def _listen(self) -> None:
        async with self._engine.connect() as connection:
            try:
                driver = (await connection.get_raw_connection()).driver_connection
                assert driver is not None
                closed = asyncio.Event()
                driver.add_termination_listener(lambda _: closed.set())
                await driver.add_listener(self.schema, self._hear)
                self.hints.publish_loss()
                while True:
                    # A dead link is silent, so ask now and then.
                    await driver.execute("SELECT 1")
                    try:
                        await asyncio.wait_for(closed.wait(), _LISTENER_CHECK_S)
                    except TimeoutError:
                        continue
            finally:
                await connection.invalidate()

    def _hear(self, _connection: object, _pid: int, _channel: str, payload: str) -> None:
        sender, hints = json.loads(payload)
        if sender != self.replica_id:
            for topic, key in hints:
                self.hints.publish(topic, key)

    async def close(self) -> None:
        await super().close()
        await self._engine.dispose()
