"""The keyword arguments that the clients and the adapters share."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Path = str | os.PathLike[str]


class Limits(TypedDict, total=False):
    """What a script may use. The host lowers a value that is above its own maximum."""

    memory_bytes: int
    cpu_time_ms: int
    wall_time_ms: int
    output_bytes: int
    pending_calls: int
    pending_bytes: int
    store_bytes: int
    open_cells: int
    concurrent_calls: int
    tool_calls: int


class Rule(TypedDict, total=False):
    """Decides about calls to MCP tools that match `tools` and, if it is given, the CEL condition `when`."""

    tools: str
    when: str
    then: Literal["allow", "ask", "deny"]


class Tls(TypedDict, total=False):
    """PEM files: the authority to trust in place of the usual ones, and a client certificate with its key."""

    ca: Path
    cert: Path
    key: Path


class HostOptions(TypedDict, total=False):
    server: str | None
    """The URL of a running host. Without it, a private host is started on first use."""
    token: str | None
    tls: Tls
    headers: Mapping[str, str]
    """Sent with every request, for a proxy in front of the host."""
    mcp_servers: Mapping[str, Mapping[str, Any]] | Path | Sequence[str]
    """Definitions by name, or the JSON file that has them. With `server`, the names of that host's MCP servers."""
    rules: Sequence[Rule]
    credentials: Mapping[str, str]
    """The values for `${credential:NAME}` in the headers of MCP servers."""
    ledger: Path
    """The SQLite file or `postgres://` URL in which the private host keeps paused scripts."""
    host_args: Sequence[str]
    """Further flags for the private host's `cellhost serve`."""


class Options(HostOptions, total=False):
    limits: Limits
    store: Mapping[str, Any]
    """What scripts can load() from the start."""
    modules: Mapping[str, str]
    """What scripts can import: the source of one ES module for each name."""
    max_output_tokens: int
    max_description_tokens: int


def check_names(given: Mapping[str, object], kind: type) -> None:
    """Refuses a misspelt option, which `**options` would otherwise swallow."""
    if unknown := given.keys() - kind.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(kind.__annotations__)}")
