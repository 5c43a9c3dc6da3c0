"""The cause of a database error, and its remedy. No text here contains data or an address."""

from enum import StrEnum

from psycopg import errors

# The code expects a table, a column or a function that the database does not have.
SCHEMA_ERRORS = (errors.UndefinedTable, errors.UndefinedColumn, errors.UndefinedFunction)


class DatabaseFault(StrEnum):
    DISK_FULL = "PostgreSQL's disk is full"
    READ_ONLY = "PostgreSQL is read-only"
    SCHEMA_DRIFT = "PostgreSQL's schema is not this version's"
    OUT_OF_RESOURCES = "PostgreSQL is out of memory or connections"
    LOCK_TIMEOUT = "A PostgreSQL lock timeout expired"
    DEADLOCK = "PostgreSQL ended a deadlock"
    IDLE_TRANSACTION = "PostgreSQL ended a transaction that this process left idle"
    STATEMENT_TIMEOUT = "A PostgreSQL statement was cancelled or timed out"
    UNREACHABLE = "PostgreSQL cannot be reached"

    @property
    def description(self) -> str:
        return f"{self}. {_REMEDIES.get(self, 'Retry the request later.')}"


_REMEDIES = {
    DatabaseFault.DISK_FULL: "Add disk space, then consider a lower WAKELINE_RETENTION_DAYS.",
    DatabaseFault.READ_ONLY: "Unless it is failing over, point WAKELINE_DATABASE_URL at a primary.",
    DatabaseFault.SCHEMA_DRIFT: "Run `wakeline migrate`, or upgrade this process.",
}

_FAULTS_BY_ERROR: dict[type[BaseException], DatabaseFault] = {
    errors.DiskFull: DatabaseFault.DISK_FULL,
    errors.ReadOnlySqlTransaction: DatabaseFault.READ_ONLY,
    **dict.fromkeys(SCHEMA_ERRORS, DatabaseFault.SCHEMA_DRIFT),
    errors.OutOfMemory: DatabaseFault.OUT_OF_RESOURCES,
    errors.TooManyConnections: DatabaseFault.OUT_OF_RESOURCES,
    errors.LockNotAvailable: DatabaseFault.LOCK_TIMEOUT,
    errors.DeadlockDetected: DatabaseFault.DEADLOCK,
    errors.IdleInTransactionSessionTimeout: DatabaseFault.IDLE_TRANSACTION,
    errors.QueryCanceled: DatabaseFault.STATEMENT_TIMEOUT,
    TimeoutError: DatabaseFault.STATEMENT_TIMEOUT,
}


def classify_database_error(error: BaseException) -> DatabaseFault:
    """Classify one of `DATABASE_ERRORS`."""
    return _FAULTS_BY_ERROR.get(type(error), DatabaseFault.UNREACHABLE)
