"""Agent snapshots: the spec, models and tools that a turn uses, fixed when it starts."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.models import Model
from pydantic_ai.tools import ToolDefinition

from wakeline.core.database import Database
from wakeline.models.events.matching import Bind, merge_bind
from wakeline.models.services import Services
from wakeline.models.spec.agent import PYTHON_SERVER, Agent
from wakeline.models.spec.fields import SYSTEM_SOURCE, is_pattern
from wakeline.models.turns.agent_snapshots import load_snapshot, save_snapshot
from wakeline.models.turns.endings import AgentOutageError
from wakeline.models.turns.scheduler import Attempt
from wakeline.providers import json_codec
from wakeline.worker.mcp_client.connection import ServerUnreachableError
from wakeline.worker.mcp_client.listings import ToolListing
from wakeline.worker.mcp_client.servers import Servers
from wakeline.worker.turns.agent_loader import list_declared_tools, load_agent, load_model
from wakeline.worker.turns.agent_version import compute_agent_version
from wakeline.worker.turns.journal import get_current_config, retry_on_database_error
from wakeline.worker.turns.messages import (
    MAX_TOOL_NAME_LENGTH,
    UNTRUSTED_NOTICE,
    to_model_tool_name,
)
from wakeline.worker.turns.tool_policy import (
    ToolPolicy,
    ToolWithheldError,
    build_tool_policy,
    get_permission,
)
from wakeline.worker.turns.toolset import ServerToolset

_MAX_CACHED_SNAPSHOTS = 256


class _StoredSnapshot(BaseModel):
    version: str
    spec: Agent
    tools: dict[str, ToolDefinition]


@dataclass
class AgentSnapshot:
    digest: str
    version: str
    spec: Agent
    agent: PydanticAgent[Any, object]
    model: Model | None
    instructions: list[str]
    capabilities: list[AbstractCapability[Any]]
    policies: dict[str, ToolPolicy]  # of the MCP tools, by the name that the model sees
    withheld: dict[str, str]
    undeclared_python_tools: set[str]  # named by the spec, and known only during a run if at all
    toolset: ServerToolset


class SnapshotCache:
    def __init__(self, services: Services, db: Database, servers: Servers) -> None:
        self._config_store = services.config_store
        self._cipher = services.settings.cipher
        self._restore_detector = services.restore_detector
        self._db = db
        self._servers = servers
        self._by_digest: dict[str, AgentSnapshot] = {}
        self._by_inputs: dict[tuple[object, ...], AgentSnapshot] = {}
        self._warmed_version = -1
        self._renewal_seconds = min(60, services.settings.retention_days * 86_400 / 10)

    async def get_current(self, attempt: Attempt) -> AgentSnapshot:
        """Return the snapshot of the attempt's agent under the current config, and store it."""
        config = await get_current_config(self._config_store, attempt)
        trigger = config.triggers.get(attempt.trigger)
        # A trigger of another source or agent may have reused the name.
        sources = (attempt.source, SYSTEM_SOURCE)
        if trigger and trigger.source in sources and trigger.agent == attempt.agent:
            return await self._get_or_create(attempt.agent, trigger.bind)
        return await self._get_or_create(attempt.agent, json_codec.parse(attempt.trigger_bind))

    async def get_stored(self, digest: str) -> AgentSnapshot:
        if snapshot := self._by_digest.get(digest):
            return snapshot
        data = await retry_on_database_error(lambda: load_snapshot(self._db, self._cipher, digest))
        return await self._deserialize(digest, data)

    async def warm_up(self) -> None:
        """Import agents and connect to their servers before the first event needs them."""
        if self._warmed_version != self._config_store.version:
            self._warmed_version = self._config_store.version
            for name in self._config_store.config.agents:
                with suppress(AgentOutageError):  # the first turn reports it
                    await self._get_or_create(name, {})

    async def _get_or_create(self, name: str, trigger_bind: Bind) -> AgentSnapshot:
        config_version = self._config_store.version
        if (spec := self._config_store.config.agents.get(name)) is None:
            raise AgentOutageError(f"The agent {name} was removed.")
        listings = [await self._list_tools(server) for server in spec.servers]
        # In each new period, and after a restore, the snapshot is saved again.
        period = (time.monotonic() // self._renewal_seconds, self._restore_detector.mark.generation)
        inputs = (config_version, name, json_codec.dump(trigger_bind), period, *listings)
        if snapshot := self._by_inputs.get(inputs):
            return snapshot
        version = await _run_loader(compute_agent_version, spec)
        data = _serialize_snapshot(spec, version, trigger_bind, listings)
        digest = hashlib.sha256(data).hexdigest()
        snapshot = self._by_digest.get(digest) or await self._deserialize(digest, data)
        await retry_on_database_error(lambda: save_snapshot(self._db, self._cipher, digest, data))
        return _add_to_cache(self._by_inputs, inputs, snapshot)

    async def _list_tools(self, server: str) -> ToolListing:
        try:
            return await self._servers[server].list_tools()
        except ServerUnreachableError as error:
            raise AgentOutageError(str(error), server=server) from None

    async def _deserialize(self, digest: str, data: bytes) -> AgentSnapshot:
        stored = _StoredSnapshot.model_validate_json(data, extra="ignore")
        spec = stored.spec
        agent = await _run_loader(load_agent, spec.python)
        model = await _run_loader(load_model, tuple(spec.model))

        named = {tool for tool in (*spec.allow, *spec.ask, *spec.bind) if not is_pattern(tool)}
        python_tools = {tool for tool in named if tool.startswith(f"{PYTHON_SERVER}.")}
        declared = {f"{PYTHON_SERVER}.{name}" for name in list_declared_tools(agent)}
        unlisted = named - python_tools - set(stored.tools)
        withheld = {tool: f"Its server lists no {tool}." for tool in unlisted}
        policies: dict[str, ToolPolicy] = {}
        for name, definition in stored.tools.items():
            alias = _choose_alias(name, used_aliases=policies)
            try:
                policies[alias] = build_tool_policy(name, replace(definition, name=alias), spec)
            except ToolWithheldError as error:
                withheld[name] = str(error)
        snapshot = AgentSnapshot(
            digest=digest,
            version=stored.version,
            spec=spec,
            agent=agent,
            model=model,
            instructions=[text for text in (spec.instructions, UNTRUSTED_NOTICE) if text],
            # Pydantic AI omits an agent's system prompt when it is given a history.
            capabilities=[ReinjectSystemPrompt()] if spec.python else [],
            policies=policies,
            withheld=withheld,
            undeclared_python_tools=python_tools - declared,
            toolset=ServerToolset(self._servers, policies),
        )
        return _add_to_cache(self._by_digest, digest, snapshot)


async def _run_loader[A, T](load: Callable[[A], T], argument: A) -> T:
    """Run `load` in a thread, because a first use imports the model's SDK or the user's code."""
    try:
        return await asyncio.to_thread(load, argument)
    except Exception as error:
        reason = f"The agent cannot be loaded: {type(error).__name__}: {error}"
        raise AgentOutageError(reason) from None


def _serialize_snapshot(
    spec: Agent, version: str, trigger_bind: Bind, listings: list[ToolListing]
) -> bytes:
    stored = _StoredSnapshot(
        version=version,
        spec=spec.model_copy(update={"bind": merge_bind(spec.bind, trigger_bind)}),
        tools={
            name: tool
            for listing in listings
            for name, tool in listing.tools.items()
            if get_permission(spec, name, bool(tool.annotations and tool.annotations.read_only))
        },
    )
    return stored.model_dump_json().encode()


def _choose_alias(name: str, used_aliases: Container[str]) -> str:
    alias = to_model_tool_name(name)
    if alias in used_aliases or len(alias) > MAX_TOOL_NAME_LENGTH:
        suffix = hashlib.sha256(name.encode()).hexdigest()[:8]
        return f"{alias[: MAX_TOOL_NAME_LENGTH - 9]}_{suffix}"
    return alias


def _add_to_cache[K](cache: dict[K, AgentSnapshot], key: K, value: AgentSnapshot) -> AgentSnapshot:
    if len(cache) >= _MAX_CACHED_SNAPSHOTS:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
