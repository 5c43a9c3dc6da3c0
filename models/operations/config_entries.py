"""Reading and changing sources, triggers and destinations, for the API and the dashboard."""

import heapq
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from pydantic import Field

from wakeline.core.database import Transaction
from wakeline.core.errors import ConflictError, ForbiddenError, NotFoundError, ValidationFailedError
from wakeline.core.principal import Principal
from wakeline.models.audit import record_action
from wakeline.models.operations import binding_policy
from wakeline.models.operations.body import Body
from wakeline.models.queries.config import (
    READ_ONLY_FIELDS,
    EntryFields,
    build_entry_view,
    get_write_only_fields,
)
from wakeline.models.queries.feeds import list_feeds_by_source
from wakeline.models.services import Services
from wakeline.models.spec.config import SPEC_MODELS, Config, validate_spec
from wakeline.models.spec.fields import SYSTEM_SOURCE, Duration, Secret, Spec, validate_name
from wakeline.models.spec.signing_secrets import SignedSpec
from wakeline.models.spec.source import FEED_KEYS, Source
from wakeline.models.spec.trigger import Trigger
from wakeline.models.spec.url_credentials import unmask_url
from wakeline.providers.presets import PRESETS

# Servers and agents are excluded: they can run commands, so only the config file defines them.
EntryKind = Literal["sources", "triggers", "destinations"]
WriteMode = Literal["create", "replace", "merge"]

DEFAULT_OVERLAP = timedelta(days=1)
_EPOCH = datetime.fromtimestamp(0, UTC)


class Rotation(Body):
    overlap: Duration = Field(DEFAULT_OVERLAP, description="How long previous secrets stay valid.")
    secret: Secret | None = Field(None, description="If omitted, one is generated and shown once.")


@dataclass(frozen=True)
class ConfigEntryService:
    """The entries of one `kind` that `principal` can access. The caller checks the scope."""

    services: Services
    principal: Principal
    kind: EntryKind

    async def list_page(
        self, limit: int, cursor: str | None = None, **fields: str | None
    ) -> tuple[list[EntryFields], str | None]:
        """Return up to `limit` entries after `cursor`, by name, and the next page's cursor.

        Each of `fields` that is not None must equal the entry's field of that name.
        """
        config = await self.services.config_store.load_current(self.services.db)
        section = config.get_section(self.kind)
        filters = {name: value for name, value in fields.items() if value is not None}
        matching_names = (
            name
            for name, spec in section.items()
            if name > (cursor or "")
            and self._is_visible(name, spec)
            and all(getattr(spec, key, None) == value for key, value in filters.items())
        )
        names = heapq.nsmallest(limit + 1, matching_names)
        items = await self._build_views({name: section[name] for name in names[:limit]})
        return items, names[limit - 1] if len(names) > limit else None

    async def get(self, name: str) -> EntryFields:
        config = await self.services.config_store.load_current(self.services.db)
        return await self._build_view(name, self._get_spec(config, name))

    async def put(
        self, name: str, fields: Mapping[str, Any], mode: WriteMode = "replace"
    ) -> EntryFields:
        """Store the entry `name` and return its view.

        A secret that `fields` omits is kept or, if there is none, generated and returned once.
        """
        try:
            validate_name(name)
        except ValueError as error:
            raise ValidationFailedError(f"{name[:80]!r}: {error}") from None
        async with self._lock_config() as (tx, config):
            old = (
                self._get_spec(config, name)
                if mode == "merge"
                else self._get_spec_to_replace(config, name)
            )
            if old and mode == "create":
                raise ConflictError(f"There is a {self._noun} named {name!r} already.")
            data = self._merge_fields(old, fields, keep_all=mode == "merge")
            generated = {} if any(map(data.get, FEED_KEYS)) else self._generate_secrets(data)
            spec = validate_spec(SPEC_MODELS[self.kind], data | generated)
            self._require_admin_for_feeds(old, spec)
            self._require_source_access(config, _get_source_name(name, spec))
            self._require_agent_access(config, spec)
            binding_policy.authorize_change(config, self.principal, name, old, spec)
            await self._write_entry(tx, name, spec, old or spec, "change" if old else "add")
        return await self._build_view(name, spec) | generated

    async def rotate(self, name: str, overlap: timedelta, secret: str | None = None) -> EntryFields:
        """Set `secret`, or a generated one. All previous secrets expire within `overlap`."""
        async with self._lock_config() as (tx, config):
            old = self._get_spec(config, name)
            if not isinstance(old, SignedSpec):
                raise ValidationFailedError(f"A {self._noun} has no secret.")
            if not old.secret:
                raise ValidationFailedError(
                    "The source has no secret of its own. Its feeds keep theirs."
                )
            now = await tx.value("SELECT now()")
            # The file may still contain an expired secret, which `apply` must recognize.
            is_from_file = self.services.config_store.origins[self.kind, name] == "file"
            expiry_by_secret = {
                retiring.secret: retiring.until
                for retiring in old.retiring
                if is_from_file or retiring.until > now
            }
            expiry_by_secret |= dict.fromkeys(old.secret, now + overlap)
            data = old.model_dump(by_alias=True) | {"secret": secret}
            data["retiring"] = [
                {"secret": previous_secret, "until": min(until, now + overlap)}
                for previous_secret, until in expiry_by_secret.items()
                if previous_secret != secret
            ]
            generated = self._generate_secrets(data)
            spec = validate_spec(type(old), data | generated)
            await self._write_entry(tx, name, spec, old, "rotate")
        return await self._build_view(name, spec) | generated

    async def remove(self, name: str) -> None:
        """Remove the entry. A source's events stay, but keys limited to it lose access to them."""
        async with self._lock_config() as (tx, config):
            old = self._get_spec(config, name)
            if isinstance(old, Source) and (dependents := _list_dependents(config, name)):
                raise ConflictError(
                    f"The source is in use. First remove {', '.join(dependents[:20])}."
                )
            binding_policy.authorize_change(config, self.principal, name, old, None)
            await self._write_entry(tx, name, None, old, "remove")

    @property
    def _noun(self) -> str:
        return self.kind.removesuffix("s")

    @asynccontextmanager
    async def _lock_config(self) -> AsyncIterator[tuple[Transaction, Config]]:
        async with self.services.db.transaction() as tx:
            yield tx, await self.services.config_store.lock(tx)
        await self.services.config_store.refresh()

    async def _write_entry(
        self, tx: Transaction, name: str, new: Spec | None, audited_spec: Spec, verb: str
    ) -> None:
        config_store, entry = self.services.config_store, (self.kind, name)
        exists = name in config_store.config.get_section(self.kind)
        if await config_store.write(
            tx, {entry: new}, config_store.origins[entry] if exists else "api"
        ):
            await record_action(
                tx,
                self.principal,
                f"{self._noun}.{verb}",
                name,
                _get_source_name(name, audited_spec),
            )

    def _is_visible(self, name: str, spec: Spec) -> bool:
        return self.principal.sources is None or self._can_use_source(_get_source_name(name, spec))

    def _can_use_source(self, source: str) -> bool:
        # System events contain data from every source.
        return self.principal.sources is None or (
            source != SYSTEM_SOURCE and self.principal.can_access(source)
        )

    def _get_spec(self, config: Config, name: str) -> Spec:
        spec = config.get_section(self.kind).get(name)
        if spec is None or not self._is_visible(name, spec):
            raise NotFoundError(f"There is no {self._noun} named {name[:64]!r}.")
        return spec

    def _get_spec_to_replace(self, config: Config, name: str) -> Spec | None:
        spec = config.get_section(self.kind).get(name)
        if (self.kind, name) in config.unreadable:  # so its source and its bindings are unknown
            self.principal.require_admin()
        if self.kind == "sources":
            self._require_source_access(config, name)
        elif spec and not self._is_visible(name, spec):
            raise ForbiddenError(f"This key cannot use the name {name!r}. Choose another.")
        return spec

    def _require_source_access(self, config: Config, source: str) -> None:
        if not self._can_use_source(source):
            raise ForbiddenError(f"This key is limited to some sources, and {source!r} is not one.")
        if (
            self.principal.sources is not None
            and self.kind != "sources"
            and source not in config.sources
        ):
            # The default message suggests similar names, which must not leak to this key.
            raise ValidationFailedError(
                f"source: there is no source named {source!r}; add it first"
            )

    def _require_agent_access(self, config: Config, spec: Spec) -> None:
        """Reject another source's agent: its turns would expose that source's tool results."""
        if self.principal.sources is None or not isinstance(spec, Trigger):
            return
        accessible_triggers = [
            trigger for trigger in config.triggers.values() if self._can_use_source(trigger.source)
        ]
        if not any(
            trigger.agent == spec.agent and trigger.action in ("run", spec.action)
            for trigger in accessible_triggers
        ):
            raise ForbiddenError(
                "This key may wake only the agents that its sources wake already. "
                f"Ask the admin for a first trigger to {spec.agent!r}."
            )

    def _require_admin_for_feeds(self, old: Spec | None, new: Spec) -> None:
        """Reject a key's change to feeds, which run with their server's credentials."""
        if self.principal.is_admin or not isinstance(new, Source) or not new.server:
            return
        if not isinstance(old, Source) or old.feed_config_key != new.feed_config_key:
            raise ForbiddenError(
                "Only the admin token may connect a source to a server or change its feeds."
            )

    def _merge_fields(
        self, old: Spec | None, fields: Mapping[str, Any], keep_all: bool
    ) -> dict[str, Any]:
        if "retiring" in fields:
            raise ValidationFailedError("retiring: only a rotation sets this")
        write_only = get_write_only_fields(SPEC_MODELS[self.kind])
        stored = old.model_dump(by_alias=True) if old else {}
        data = {key: value for key, value in stored.items() if keep_all or key in write_only}
        for key, value in fields.items():
            if value is None and key not in write_only:
                data.pop(key, None)
            elif value is not None and key not in READ_ONLY_FIELDS:  # so that a GET can be PUT back
                data[key] = value
        if isinstance(fields.get("url"), str):
            try:
                data["url"] = unmask_url(fields["url"], stored.get("url"))
            except ValueError as error:
                raise ValidationFailedError(f"url: {error}") from None
        if isinstance(old, SignedSpec) and data["secret"] not in (old.secret, *old.secret[:1]):
            # Setting a secret directly ends the overlap. `apply` must still recognize these.
            data["retiring"] = [
                {"secret": retiring.secret, "until": _EPOCH} for retiring in old.retiring
            ]
        if data.get("secret") == stored.get("secret") == []:
            del data["secret"]  # so that one is generated if the source loses its feeds
        return data

    def _generate_secrets(self, data: Mapping[str, Any]) -> dict[str, str]:
        if self.kind == "triggers":
            return {}
        preset = PRESETS.get(str(data.get("provider")), PRESETS["standard"])
        required_fields = ["secret", "verify_token"] if preset.confirm else ["secret"]
        return {
            name: preset.scheme.generate_secret()
            for name in required_fields
            if data.get(name) is None
        }

    async def _build_view(self, name: str, spec: Spec) -> EntryFields:
        return (await self._build_views({name: spec}))[0]

    async def _build_views(self, specs: Mapping[str, Spec]) -> list[EntryFields]:
        settings, origins = self.services.settings, self.services.config_store.origins
        views = {
            name: build_entry_view(settings, name, spec, origins[self.kind, name])
            for name, spec in specs.items()
        }
        sources = list(specs) if self.kind == "sources" else []
        for name, feeds in (await list_feeds_by_source(self.services.db, sources)).items():
            views[name]["feeds"] = [feed.model_dump() for feed in feeds]
        return list(views.values())


def _get_source_name(name: str, spec: Spec) -> str:
    return getattr(spec, "source", name)


def _list_dependents(config: Config, source: str) -> list[str]:
    return [
        f"{kind}.{name}"
        for kind in ("triggers", "destinations")
        for name, spec in config.get_section(kind).items()
        if _get_source_name(name, spec) == source
    ]
