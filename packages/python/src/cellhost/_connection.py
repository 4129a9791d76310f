"""The way to a host: a channel with its credentials, and the private host behind it if there is one."""

import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from . import _wire
from ._errors import CellhostError, HostError, host_error
from ._host import PrivateHost
from ._options import HostOptions, Tls

_TLS_NEEDS_HTTPS = "tls needs a server whose URL starts with https://"
_LOOPBACK = re.compile(r"(.+\.)?localhost\.?|(::ffff:)?127(\.\d+){3}|::1?|0\.0\.0\.0")
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
]


class Connection:
    """Connects on first use, and again after a private host has died. Any thread may use it."""

    def __init__(self, options: HostOptions):
        self._options = options
        self._lock = threading.Lock()
        self._link: _Link | None = None
        self._is_closed = False
        self.mcp_servers = _server_names(options)
        if options.get("tls") is not None and not options.get("server"):
            raise ValueError(_TLS_NEEDS_HTTPS)
        headers = {name.lower(): value for name, value in options.get("headers", {}).items()}
        if token := options.get("token"):
            headers["authorization"] = f"Bearer {token.strip()}"
        self._metadata = tuple(headers.items())

    def call(self, name: str, request: Message | Iterator[Message]) -> Any:
        """Returns the RPC's response, or the stream of its responses."""
        method = _wire.method(name)
        shape = "_".join("stream" if many else "unary" for many in (method.client_streaming, method.server_streaming))
        start = getattr(self._channel(), shape)(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=GetMessageClass(method.input_type).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )
        try:
            return start(request, metadata=self._metadata)
        except grpc.RpcError as error:
            raise typed(error) from None

    def check_process(self) -> None:
        """Refuses a connection that came through a fork, on which a request would wait forever."""
        if self._link and self._link.owner != os.getpid():
            raise CellhostError("this client was first used before a fork; make a new one in this process")

    def _channel(self) -> grpc.Channel:
        self.check_process()
        with self._lock:
            if self._is_closed:
                raise CellhostError("this client has been closed")
            if self._link and self._link.host and not self._link.host.is_running():
                self._link.close()
                self._link = None
            self._link = self._link or _Link(self._options)
            return self._link.channel

    def await_restart(self) -> None:
        """Call it when the connection has broken, so that the next request does not find a host that is still dying."""
        if (link := self._link) and link.host:
            link.host.is_running(patience=1)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._link:
                self._link.close()


class _Link:
    def __init__(self, options: HostOptions):
        url = options.get("server")
        self.owner = os.getpid()
        self.host = None if url else PrivateHost(options)
        self.channel = _open(self.host.url if self.host else url or "", options.get("tls"))
        # It also runs when the link is collected, and when the program ends.
        self.close = weakref.finalize(self, _release, self.channel, self.host, self.owner)


def _release(channel: grpc.Channel, host: PrivateHost | None, owner: int) -> None:
    # A forked child has a copy of this object, and must leave its parent's host alone.
    if os.getpid() == owner:
        channel.close()
        if host:
            host.stop()


def _open(url: str, tls: Tls | None) -> grpc.Channel:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    # grpcio would send even a connection to this machine through `http_proxy`.
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", not _LOOPBACK.fullmatch(parts.hostname or "localhost"))]
    if parts.scheme in ("https", "grpcs"):
        files: Mapping[str, Any] = tls or {}
        pem = (Path(files[name]).read_bytes() if name in files else None for name in ("ca", "key", "cert"))
        return grpc.secure_channel(parts.netloc, grpc.ssl_channel_credentials(*pem), options)
    if tls is not None:
        raise ValueError(_TLS_NEEDS_HTTPS)
    if parts.scheme in ("grpc+unix", "unix"):
        # The default authority is the socket's escaped path, which is not a valid one.
        return grpc.insecure_channel(f"unix:{parts.path}", [*options, ("grpc.default_authority", "localhost")])
    if parts.scheme in ("http", "grpc"):
        return grpc.insecure_channel(parts.netloc, options)
    raise ValueError(f"server must start with http://, https://, grpc:// or grpc+unix://, and is {url!r}")


def _server_names(options: HostOptions) -> list[str]:
    servers = options.get("mcp_servers", ())
    is_file = isinstance(servers, str | os.PathLike)
    is_definition = is_file or isinstance(servers, Mapping)
    if options.get("server"):
        if is_definition or options.get("rules") or options.get("ledger") or options.get("host_args"):
            raise ValueError(
                "rules, ledger, host_args and definitions of MCP servers set up a private host; "
                "with server=, set them on that host and pass mcp_servers as a list of names"
            )
    elif servers and not is_definition and not options.get("host_args"):
        raise ValueError("a private host needs the definitions of mcp_servers, as a dict or the path of a JSON file")
    return ["*"] if isinstance(servers, str | os.PathLike) else list(servers)


def typed(error: Any) -> HostError:
    """The package's error for one of grpcio's."""
    info = _wire.status.ErrorInfo()
    details = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    try:
        for detail in _wire.status.Status.FromString(details).details:
            if detail.type_url.endswith("/google.rpc.ErrorInfo"):
                info.ParseFromString(detail.value)
    except DecodeError:
        info.Clear()  # The code and the message still say what happened.
    return host_error(error.details() or error.code().name, error.code().name, info.reason, info.metadata)


def refusal(refused: "_wire.cells.Refused") -> HostError:
    code = next((code.name for code in grpc.StatusCode if code.value[0] == refused.code), "UNKNOWN")
    return host_error(refused.message, code, refused.reason, refused.metadata)
