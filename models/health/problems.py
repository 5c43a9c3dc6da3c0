"""The faults that affect the whole deployment."""

from enum import StrEnum

from pydantic import BaseModel, Field

from wakeline.core.database_faults import DatabaseFault


class ProblemCode(StrEnum):
    DATABASE_UNAVAILABLE = "database_unavailable"
    DISK_FULL = "disk_full"
    READ_ONLY = "read_only"
    SCHEMA_DRIFT = "schema_drift"
    ROUTER_STALLED = "router_stalled"
    REDIS_UNUSABLE = "redis_unusable"
    DATABASE_RESTORED = "database_restored"
    UNREADABLE_CONFIG = "unreadable_config"
    WORKER_FAILING = "worker_failing"

    @property
    def summary(self) -> str:
        """The cause and the remedy, with no name or address, so that anyone may read it."""
        return _SUMMARIES[self]


_SUMMARIES = {
    ProblemCode.DATABASE_UNAVAILABLE: "PostgreSQL is unavailable. Run `wakeline doctor`.",
    ProblemCode.DISK_FULL: DatabaseFault.DISK_FULL.description,
    ProblemCode.READ_ONLY: DatabaseFault.READ_ONLY.description,
    ProblemCode.SCHEMA_DRIFT: DatabaseFault.SCHEMA_DRIFT.description,
    ProblemCode.ROUTER_STALLED: "The router makes no progress, so events are stored and wait.",
    ProblemCode.REDIS_UNUSABLE: (
        "Redis cannot be used, so work starts up to 1 s late. Check WAKELINE_REDIS_URL."
    ),
    ProblemCode.DATABASE_RESTORED: (
        "The database is a restored copy, so turns and feeds are held. Run `wakeline recover`."
    ),
    ProblemCode.UNREADABLE_CONFIG: (
        "A stored config entry is unreadable, so its work waits or is set aside. "
        "Add the secret key or upgrade this process, or else apply the entry again."
    ),
    ProblemCode.WORKER_FAILING: "A worker cannot do some of its work.",
}


class Problem(BaseModel):
    code: ProblemCode
    summary: str
    detail: str | None = Field(description="Null for a key limited to some sources.")

    @classmethod
    def create(cls, code: ProblemCode, detail: str | None = None) -> Problem:
        return cls(code=code, summary=code.summary, detail=detail)
