"""The two clients for scripts."""

import asyncio
import json
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ._connection import Connection
from ._options import Options, check_names
from ._result import Result
from ._runner import DECLINED, OnCall, OnOutput, Runner, describe, resumption
from ._tools import Toolbox, Tools

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _Client:
    def __init__(self, tools: Tools = (), **options: "Unpack[Options]"):
        check_names(options, Options)
        self._options, self._toolbox = options, Toolbox(tools)
        self._connection = Connection(options)
        self._runner = Runner(self._connection, options)

    @cached_property
    def _described(self) -> tuple[str, dict[str, Any]]:
        return describe(self._connection, self._toolbox, self._options)

    @property
    def description(self) -> str:
        """For the model: the rules of a script, and the declarations of the tools."""
        return self._described[0]

    @property
    def input_schema(self) -> dict[str, Any]:
        """For the model: the JSON Schema of an object whose `source` is the script."""
        return self._described[1]

    @property
    def store(self) -> dict[str, Any]:
        """A copy of what scripts have kept with store()."""
        return {key: json.loads(value) for key, value in self._runner.store.items()}


class CodeMode(_Client):
    """Runs scripts that call `tools`. The scripts share one store, so use one of these for each conversation.

    Several threads may run scripts at once.
    """

    def run(self, source: str, *, on_output: OnOutput = None, on_call: OnCall = None) -> Result:
        """Runs a script until it ends or needs an approval. A script's failure is in the result, and is not raised.

        The callbacks get each printed item and each tool call as it comes, on the thread that called this.
        """
        return self._runner.run(self._runner.order(source, self._toolbox, on_output, on_call))

    def resume(
        self,
        token: str,
        approve: Collection[str] = (),
        *,
        reason: str = DECLINED,
        on_output: OnOutput = None,
        on_call: OnCall = None,
    ) -> Result:
        """Continues a paused script. The calls whose ids are in `approve` run, and the others throw `reason`.

        The first answer to a call stands. Resuming a token again runs nothing, and returns where its script stands.
        """
        script = resumption(token, approve, reason)
        return self._runner.run(self._runner.order(script, self._toolbox, on_output, on_call))

    def close(self) -> None:
        """Stops running scripts, and the private host."""
        self._connection.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncCodeMode(_Client):
    """`CodeMode` for asyncio. Async tools run on the caller's loop, and cancelling a run cancels them."""

    async def run(self, source: str, *, on_output: OnOutput = None, on_call: OnCall = None) -> Result:
        """As `CodeMode.run`. The callbacks may be async."""
        return await self._runner.run_async(self._runner.order(source, self._toolbox, on_output, on_call))

    async def resume(
        self,
        token: str,
        approve: Collection[str] = (),
        *,
        reason: str = DECLINED,
        on_output: OnOutput = None,
        on_call: OnCall = None,
    ) -> Result:
        """As `CodeMode.resume`."""
        script = resumption(token, approve, reason)
        return await self._runner.run_async(self._runner.order(script, self._toolbox, on_output, on_call))

    async def close(self) -> None:
        """Stops running scripts, and the private host."""
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> "Self":
        try:
            # Fetch it now, so that reading `description` does not block the loop.
            await asyncio.to_thread(lambda: self._described)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
