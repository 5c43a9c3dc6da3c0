"""Process settings from environment variables. All other config is stored in PostgreSQL."""

import os
import re
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal, Self

import psycopg
import redis
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from wakeline.core.encryption import SecretCipher
from wakeline.core.errors import ValidationFailedError
from wakeline.core.http.origins import normalize_origin

# Files in `data_dir` from which other commands read the settings of a `wakeline run`.
KEYS_FILE = "keys.env"
RUNNING_FILE = "running.env"

_SETUP_HINTS = {
    "database_url": "Point it at PostgreSQL, or start `wakeline run` in this directory first.",
    "redis_url": "Point it at Redis or Valkey, such as redis://localhost:6379/0.",
    "secret_key": "Generate one with `openssl rand -base64 32`, and share it among all processes.",
    "admin_token": "Generate one with `openssl rand -hex 24`.",
}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="WAKELINE_", env_ignore_empty=True, extra="ignore")

    database_url: SecretStr | None = None
    redis_url: SecretStr | None = None
    secret_key: SecretStr | None = None
    admin_token: SecretStr | None = None
    host: str = "127.0.0.1"
    port: int = Field(8787, ge=1, le=65535)
    public_url: str | None = None
    api_url: str | None = None  # base URL of the admin API, for CLI commands
    data_dir: Path = Path(".wakeline")
    lease_seconds: float = Field(15, ge=1)
    retention_days: float = Field(30, gt=0, le=36_500)
    trusted_hosts: Annotated[list[str], NoDecode] = []
    allowed_origins: Annotated[list[str], NoDecode] = []  # for /mcp, besides the receiver's origin
    max_turns: int = Field(1000, ge=1)  # concurrent turns per worker
    max_turn_memory_mb: int = Field(512, ge=16)  # MiB for all the turns of a worker
    shutdown_seconds: float = Field(25, ge=0)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @classmethod
    def load(cls) -> Self:
        """Return settings from the environment, and from `data_dir` if a server URL is unset."""
        try:
            settings = cls()
            if settings.database_url and settings.redis_url:
                return settings
            file_names = [RUNNING_FILE] if settings.database_url else [KEYS_FILE, RUNNING_FILE]
            files = [f for name in file_names if os.access(f := settings.data_dir / name, os.R_OK)]
            # A `wakeline run` with an embedded database is a different deployment from
            # `database_url`.
            if settings.database_url and any("DATABASE_URL=" in f.read_text() for f in files):
                return settings
            return cls(_env_file=files)
        except ValidationError as error:
            messages = [f"WAKELINE_{e['loc'][0]}".upper() + f": {e['msg']}" for e in error.errors()]
            raise ValidationFailedError("\n".join(messages).replace("Value error, ", "")) from None

    def get_required(self, name: str) -> str:
        secret: SecretStr | None = getattr(self, name)
        if secret is None:
            raise ValidationFailedError(f"WAKELINE_{name.upper()} is not set. {_SETUP_HINTS[name]}")
        return secret.get_secret_value()

    @cached_property
    def cipher(self) -> SecretCipher:
        try:
            return SecretCipher(self.get_required("secret_key").split(","))
        except ValueError:
            raise ValidationFailedError(
                f"WAKELINE_SECRET_KEY must be 32 bytes in base64. {_SETUP_HINTS['secret_key']}"
            ) from None

    @property
    def local_url(self) -> str:
        """The receiver's URL on this host."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @property
    def base_url(self) -> str:
        """The receiver's URL for webhook senders."""
        return self.public_url or self.local_url

    @cached_property
    def mcp_origins(self) -> frozenset[str]:
        """The normalized `Origin` values that /mcp accepts."""
        receiver_urls = ["/".join(self.base_url.split("/")[:3])]
        if self.base_url in (f"http://127.0.0.1:{self.port}", f"http://[::1]:{self.port}"):
            receiver_urls.append(f"http://localhost:{self.port}")
        return frozenset(filter(None, map(normalize_origin, receiver_urls + self.allowed_origins)))

    def get_hook_url(self, source: str) -> str:
        return f"{self.base_url}/hooks/{source}"

    @field_validator("database_url")
    @classmethod
    def _normalize_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        normalized_url, match_count = re.subn(
            r"^postgres(ql)?(\+\w+)?://", "postgresql://", url.get_secret_value()
        )
        if not match_count:
            raise ValueError("must look like postgresql://user:password@host/database")
        try:
            psycopg.conninfo.conninfo_to_dict(normalized_url)
        except psycopg.ProgrammingError:  # its message may include the password
            raise ValueError(
                "accepts only libpq's options, and a password must be percent-encoded"
            ) from None
        return SecretStr(normalized_url)

    @field_validator("redis_url")
    @classmethod
    def _validate_redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        try:
            if url:
                redis.ConnectionPool.from_url(url.get_secret_value())
        except ValueError:  # its message may include the password
            raise ValueError("must look like redis://host:6379/0, rediss://… or unix://…") from None
        return url

    @field_validator("public_url", "api_url")
    @classmethod
    def _validate_http_url(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^/\s?#@]+(/[^\s?#]*)?", url := url.strip()):
            raise ValueError("must look like https://wakeline.example, with no password or query")
        return url and url.rstrip("/")

    @field_validator("trusted_hosts")
    @classmethod
    def _validate_trusted_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not re.fullmatch(r"[\w.-]+", host, re.ASCII):
                try:
                    ip_network(host, strict=False)
                except ValueError:
                    raise ValueError(
                        f"{host!r} is not a name, an address or a network. Leave out any scheme "
                        "and port, as in app.internal,127.0.0.1,10.0.0.0/8"
                    ) from None
        return hosts

    @field_validator("allowed_origins")
    @classmethod
    def _validate_origins(cls, origins: list[str]) -> list[str]:
        for origin in origins:
            if normalize_origin(origin) is None:
                raise ValueError(
                    f"{origin!r} is not an origin. Give a scheme, a host and an optional port, "
                    "with no path or wildcard, as in https://app.example,http://localhost:6274"
                )
        return origins

    @field_validator("log_level", mode="before")
    @classmethod
    def _normalize_log_level(cls, level: str) -> str:
        return level.lower()

    @field_validator("trusted_hosts", "allowed_origins", mode="before")
    @classmethod
    def _split_list(cls, value: str | list[str]) -> list[str]:
        return value.replace(",", " ").split() if isinstance(value, str) else value
