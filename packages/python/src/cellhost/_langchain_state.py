"""The graph's state as a script's calls see it. A tool changes it by returning a Command."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage, convert_to_messages
from langgraph.channels import EphemeralValue, LastValue, UntrackedValue
from langgraph.errors import InvalidUpdateError
from langgraph.types import Command

from ._errors import ToolError
from ._langchain_news import News
from ._langgraph import channel_of

# In one step of the graph, these take only one value.
_WITHOUT_REDUCER = (LastValue, EphemeralValue, UntrackedValue)


class ScriptState:
    """Each call sees the updates of the script's earlier calls. The graph gets them when the script ends."""

    def __init__(self, runtime: Any, news: News, earlier: Iterable[Command[Any]] = ()):
        self.values, self._config, self._news = runtime.state, runtime.config, news
        self.commands: list[Command[Any]] = []
        self._channels: dict[str, Any] = {}
        self._lock = threading.Lock()
        for command in earlier:
            self._apply(command, self.values)

    def take(self, output: Any, call: Any, seen: Any) -> ToolMessage:
        """Takes a ToolNode's output for a call that began with the state `seen`, and returns the call's message."""
        results: list[Any] = []
        for each in output if isinstance(output, list) else [output]:
            command: Command[Any] = each if isinstance(each, Command) else Command(update=each)
            if command.graph:
                raise ToolError(f"{call['name']} returned a Command for another graph; the model must call it itself")
            update, others = _update(command), list[Any]()
            for message in convert_to_messages(update.pop("messages", [])):
                (results if getattr(message, "tool_call_id", None) == call["id"] else others).append(message)
            if update or others or command.goto:
                command = replace(command, update={**update, "messages": others} if others else update)
                with self._lock:
                    self._apply(command, seen)
                    self._news.add(command=command)
        return results[0] if results else ToolMessage("", tool_call_id=call["id"])

    def _apply(self, command: Command[Any], seen: Any) -> None:
        for key, value in _update(command).items():
            if channel := self._channels.get(key) or channel_of(self._config, key):
                if isinstance(channel, _WITHOUT_REDUCER) and self.values.get(key) is not seen.get(key):
                    raise InvalidUpdateError(f"two parallel calls of a script changed {key!r}, which has no reducer")
                channel.update([value])
                self._channels[key], self.values = channel, {**self.values, key: channel.get()}
        self.commands.append(command)

    def for_the_graph(self) -> list[Command[Any]]:
        last = {key: command for command in self.commands for key in _update(command)}

        def counts(command: Command[Any], key: str) -> bool:
            return last[key] is command or not isinstance(self._channels.get(key), _WITHOUT_REDUCER)

        return [
            replace(command, update={key: value for key, value in _update(command).items() if counts(command, key)})
            for command in self.commands
        ]


def _update(command: Command[Any]) -> dict[str, Any]:
    return dict(command.update or {})
