"""Store the config in PostgreSQL, and cache it in each process."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from wakeline.core.database import Database, Queries, Row, Transaction
from wakeline.core.encryption import DecryptionError, SecretCipher
from wakeline.core.errors import ValidationFailedError
from wakeline.core.single_flight import SingleFlight
from wakeline.models.config.source_removal import revoke_source_access
from wakeline.models.feeds.desired_state import sync_feeds
from wakeline.models.spec.config import (
    SPEC_MODELS,
    Config,
    Entry,
    EntryKind,
    UnreadableEntry,
    parse_stored_spec,
)
from wakeline.models.spec.fields import Spec
from wakeline.models.spec.signing_secrets import SignedSpec
from wakeline.models.stats.worker_heartbeats import has_worker_with_other_key

Origin = Literal["file", "api"]

_UNDECRYPTABLE = UnreadableEntry("WAKELINE_SECRET_KEY cannot decrypt it", None)

# It returns one row with no `kind` if nothing has changed.
_LOAD_CHANGES = """
SELECT kind, name, sealed, origin, coalesce(version, -1) AS version, generation,
       (SELECT coalesce(max(version), -1) FROM config) AS max_version
FROM installation LEFT JOIN config ON version > %(cached_version)s ORDER BY version
"""


@dataclass(frozen=True)
class Change:
    action: Literal["add", "change", "remove"]
    kind: EntryKind
    name: str
    fields: list[str]  # names only, since the values may be secret


class ConfigStore:
    def __init__(self, db: Database, cipher: SecretCipher) -> None:
        self.config = Config()
        self.origins: dict[Entry, Origin] = {}
        self.version = -1
        self._generation = 0
        self._db = db
        self._cipher = cipher
        self._load_shared = SingleFlight(partial(self.load_current, db))

    async def refresh(self) -> None:
        """Load every change that was committed before this call. Callers share one query."""
        await self._load_shared()

    async def load_current(self, db: Queries) -> Config:
        """Load the entries that are newer than `version` from `db`, and return the config.

        Raise `DecryptionError` only if the first load can decrypt no entry at all.
        """
        cached_version = self.version
        rows = await db.all(_LOAD_CHANGES, cached_version=cached_version)
        if cached_version >= 0 and (
            rows[0]["max_version"] < cached_version or rows[0]["generation"] != self._generation
        ):  # the database was restored, and may lack what is cached
            rows = await db.all(_LOAD_CHANGES, cached_version=-1)
            self._apply_rows(Config(), rows)
        else:  # a concurrent load may have advanced `version` during the query
            self._apply_rows(self.config, [row for row in rows if row["version"] > self.version])
        self._generation = rows[0]["generation"]
        return self.config

    async def is_missing_key(self, db: Queries) -> bool:
        """Return whether this worker should leave all work to one that has another secret key.

        If there is none, the data may be corrupt, and only what depends on it must wait.
        """
        return self._cipher.has_failed and await has_worker_with_other_key(
            db, self._cipher.fingerprints
        )

    async def apply(self, desired: Config, *, dry_run: bool = False) -> list[Change]:
        """Store the entries of `desired`, which was read from a file, and return the changes.

        An entry that `desired` lacks is removed only if its origin is `file`.
        """
        async with self._db.transaction() as tx:
            stored = await self.lock(tx)
            entries: dict[Entry, Spec | None] = {
                (kind, name): None
                for kind in SPEC_MODELS
                for name in sorted(stored.list_names(kind))
                if self.origins[kind, name] == "file"
            }
            for kind in SPEC_MODELS:
                for name, spec in desired.get_section(kind).items():
                    old = stored.get_section(kind).get(name)
                    if isinstance(spec, SignedSpec) and isinstance(old, SignedSpec):
                        spec = spec.merge_rotations(old)
                    entries[kind, name] = spec
            return await self.write(tx, entries, "file", dry_run=dry_run)

    async def lock(self, tx: Transaction) -> Config:
        """Block other writers until `tx` ends, and return the current config.

        The lock makes versions increase in commit order.
        """
        await tx.run("SELECT pg_advisory_xact_lock(hashtext('wakeline.config'))")
        return await self.load_current(tx)

    async def write(
        self,
        tx: Transaction,
        entries: Mapping[Entry, Spec | None],
        origin: Origin,
        *,
        dry_run: bool = False,
    ) -> list[Change]:
        """Store `entries`, removing those that are None, and return the changes.

        Call `lock` first. Raise `ValidationFailedError` if a reference would be unresolved.
        """
        new_config = self.config.apply_changes(entries)
        if errors := list(new_config.find_broken_references()):
            raise ValidationFailedError("\n".join(errors))
        changes = [
            change
            for entry, spec in entries.items()
            if (change := self._diff_entry(entry, spec, origin))
        ]
        if changes and not dry_run:
            specs = [entries[change.kind, change.name] for change in changes]
            await tx.run(
                """
                INSERT INTO config (kind, name, sealed, origin, version)
                SELECT kind, name, sealed, %(origin)s, %(version)s
                FROM unnest(%(kinds)s::text[], %(names)s::text[], %(ciphertexts)s::bytea[])
                    AS changed (kind, name, sealed)
                ON CONFLICT (kind, name) DO UPDATE
                SET sealed = excluded.sealed, origin = excluded.origin, version = excluded.version
                """,
                kinds=[change.kind for change in changes],
                names=[change.name for change in changes],
                ciphertexts=[spec and self._encrypt_spec(spec) for spec in specs],
                origin=origin,
                # From the clock, so that no version is used again after a restore.
                version=max(self.version + 1, time.time_ns() // 10**6),
            )
            await sync_feeds(tx, self.config, new_config)
            removed = [
                change.name
                for change in changes
                if (change.kind, change.action) == ("sources", "remove")
            ]
            await revoke_source_access(tx, removed)
        return changes

    def _apply_rows(self, config: Config, rows: list[Row]) -> None:
        changes: dict[Entry, Spec | UnreadableEntry | None] = {}
        for row in (row for row in rows if row["kind"]):
            entry, ciphertext = (row["kind"], row["name"]), row["sealed"]
            changes[entry] = ciphertext and self._decrypt_spec(row["kind"], ciphertext)
            self.origins[entry] = row["origin"]
        stored = list(filter(None, changes.values()))
        if self.version < 0 and stored and all(spec is _UNDECRYPTABLE for spec in stored):
            raise DecryptionError
        if rows:
            self.config, self.version = config.apply_changes(changes), rows[-1]["version"]

    def _decrypt_spec(self, kind: EntryKind, ciphertext: bytes) -> Spec | UnreadableEntry:
        try:
            return parse_stored_spec(kind, self._cipher.decrypt(ciphertext))
        except DecryptionError:
            return _UNDECRYPTABLE

    def _encrypt_spec(self, spec: Spec) -> bytes:
        # The entire spec is encrypted, because `${…}` can put a secret into any field.
        return self._cipher.encrypt(spec.model_dump_json(by_alias=True).encode())

    def _diff_entry(self, entry: Entry, new: Spec | None, origin: Origin) -> Change | None:
        kind, name = entry
        old = self.config.get_section(kind).get(name)
        if entry in self.config.unreadable:
            return Change("change" if new else "remove", kind, name, [])
        if old is None or new is None:
            return None if old is new else Change("add" if new else "remove", kind, name, [])
        before, after = old.model_dump(by_alias=True), new.model_dump(by_alias=True)
        fields = [field for field in after if before[field] != after[field]]
        if fields or self.origins[entry] != origin:
            return Change("change", kind, name, fields)
        return None
