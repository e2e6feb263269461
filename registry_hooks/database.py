"""The queue's database: SQLite in the working folder, or PostgreSQL. Its locks are released when their holder dies."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sa
from dbos import DBOS
from dbos import error as dbos_errors

from modelops.base.errors import InputError, StoreError
from modelops.base.text import without_credentials
from modelops.storage.scratch import locked

URL_SETTING = "MODELOPS_QUEUE_URL"
DEFAULT_FILE = "modelops-queue.db"
# PostgreSQL then notices within half a minute that a lock holder's machine has gone.
_KEEPALIVE = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"


class LockTakenError(Exception):
    """A living process holds the lock."""


@dataclass(frozen=True)
class Database:
    url: sa.URL

    @classmethod
    def from_environment(cls) -> "Database":
        hint = "write postgresql://USER:PASSWORD@HOST/DATABASE, or unset it for SQLite in the working folder."
        try:
            url = sa.make_url(os.environ.get(URL_SETTING, "").strip() or f"sqlite:///{DEFAULT_FILE}")
        except (sa.exc.ArgumentError, ValueError):
            raise InputError(f"{URL_SETTING} is not a database URL.", hint) from None
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            return cls(url.set(database=os.path.abspath(str(url.database))))
        if url.get_backend_name() not in ("postgres", "postgresql") or not url.database:
            raise InputError(f"{URL_SETTING} names neither a PostgreSQL database nor a SQLite file.", hint)
        if find_spec("psycopg") is None:
            raise InputError("a queue on PostgreSQL needs psycopg.", "install modelops with its `postgres` extra.")
        return cls(url.set(drivername="postgresql+psycopg", query={"connect_timeout": "5", **url.query}))

    def __repr__(self) -> str:
        return str(self.file or without_credentials(str(self.url.set(drivername="postgresql"))))

    @property
    def file(self) -> Path | None:
        return Path(str(self.url.database)) if self.url.drivername == "sqlite" else None

    @property
    def full_url(self) -> str:
        return self.url.render_as_string(hide_password=False)

    @cached_property
    def engine(self) -> sa.Engine:
        if self.file is None:
            return sa.create_engine(self.url, pool_pre_ping=True, max_overflow=-1)
        engine = sa.create_engine(self.url, max_overflow=-1, connect_args={"timeout": 20})
        sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
        return engine

    @property
    def exists(self) -> bool:
        if self.file is not None and not self.file.exists():
            return False
        with self.errors("open"):
            return sa.inspect(self.engine).has_table("workflow_status", None if self.file else "dbos")

    def create(self) -> None:
        """Make the tables, or bring them up to date."""
        logging.getLogger("dbos").setLevel(logging.ERROR)
        with self.errors("open"):
            if self.file is not None:
                self._lock_folder.mkdir(parents=True, exist_ok=True)
                # With a write-ahead log, workers that read never hold up the receiver's commits.
                with locked(self._lock_folder), self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            DBOS.migrate(self.full_url)

    @contextmanager
    def errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, dbos_errors.DBOSException, OSError) as error:
            reason = without_credentials(str(getattr(error, "orig", error)).partition("\n")[0]).rstrip(".")
            raise StoreError(
                f"cannot {action} the queue at {self!r}: {reason}.", f"check that database, and {URL_SETTING}."
            ) from error

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[Callable[[], object]]:
        """Exclude every other user of the queue. Gives a function that raises StoreError if the lock has been lost."""
        digest = hashlib.sha256(name.encode()).digest()[:8]
        with self.errors("lock"):
            if self.file is None:
                with self._advisory_lock(int.from_bytes(digest, signed=True), wait) as connection:
                    yield self.errors("stay connected to")(lambda: connection.exec_driver_sql("SELECT 1"))
            else:
                with _file_lock(self._lock_folder / digest.hex(), wait):
                    yield lambda: None

    def prune_locks(self, before: int, *, delete: bool) -> int:
        """Count, or delete, the lock files that nobody holds, made by `before` (milliseconds since 1970)."""
        count = 0
        with self.errors("tidy"):
            for path in self._lock_folder.glob("[0-9a-f]" * 16) if self.file else ():
                with suppress(BlockingIOError, FileNotFoundError), locked(path, wait=False):
                    if path.stat().st_mtime_ns // 1_000_000 <= before:
                        if delete:
                            path.unlink()
                        count += 1
        return count

    @property
    def _lock_folder(self) -> Path:
        return Path(f"{self.file}-locks")

    @contextmanager
    def _advisory_lock(self, key: int, wait: bool) -> Iterator[sa.Connection]:
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            try:
                connection.exec_driver_sql(_KEEPALIVE)
                if wait:
                    connection.exec_driver_sql(f"SELECT pg_advisory_lock({key})")
                elif not connection.exec_driver_sql(f"SELECT pg_try_advisory_lock({key})").scalar():
                    raise LockTakenError
                yield connection
            finally:
                connection.invalidate()  # back in the pool, it would keep the lock


@contextmanager
def _file_lock(path: Path, wait: bool) -> Iterator[None]:
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise LockTakenError from None
            # If the file was pruned between the opening and the locking, others would never see this lock.
            if os.fstat(file.fileno()).st_nlink:
                yield
                return
