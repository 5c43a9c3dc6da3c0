"""What a test can script as a model's reply, independent of the protocol that carries it."""

import json
from dataclasses import dataclass, field
from enum import Enum, auto

from aiohttp import web

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


@dataclass
class Status:
    """An HTTP error response, with the status `code`."""

    code: int
    headers: dict = field(default_factory=dict)
    body: dict = field(default_factory=lambda: {"error": {"message": "not now"}})

    def to_response(self):
        return web.json_response(self.body, status=self.code, headers=self.headers)


def build_call(tool, /, **arguments):
    """Return a reply that calls `tool`. Concatenate replies for one with several calls."""
    return [{"name": tool.replace(".", "_"), "arguments": json.dumps(arguments)}]


class StopReason(Enum):
    END = auto()
    MAX_TOKENS = auto()  # the last of `Reply.calls`, if any, is truncated inside its arguments
    REFUSAL = auto()  # the request was declined before any output
    CONTENT_FILTER = auto()  # a classifier stopped the output


@dataclass
class Reply:
    """An HTTP 200 reply. `text=None` omits the text part, and `text=""` sends an empty one."""

    text: str | None = None
    calls: list = field(default_factory=list)
    reasoning: str | None = None
    stop_reason: StopReason = StopReason.END

    def get_wire_calls(self):
        """Return `calls`, with the last one's JSON truncated if the token limit was reached."""
        if self.stop_reason is not StopReason.MAX_TOKENS or not self.calls:
            return self.calls
        *complete, last = self.calls
        return [*complete, last | {"arguments": last["arguments"][:-5]}]


class ProviderError(Enum):
    """An error that each protocol renders with its provider's own status and body."""

    NO_CREDIT = auto()
    INVALID_KEY = auto()
    UNKNOWN_MODEL = auto()
    RATE_LIMIT = auto()
    CONTEXT_OVERFLOW = auto()
    REQUEST_TOO_LARGE = auto()  # OpenAI only: one request exceeds the tokens-per-minute limit


class GatewayFault(Enum):
    """A malformed response from a proxy in front of the provider. The default status is 200."""

    HTML_200 = auto()
    HTML_404 = auto()
    HTML_413 = auto()
    HTML_502 = auto()
    EMPTY_BODY = auto()
    TRUNCATED_BODY = auto()  # the first half of a valid JSON body or event stream
    ERROR_OBJECT = auto()
    EMPTY_LIST = auto()  # of choices, output, content or candidates, with no stop reason
    NULL_LIST = auto()
