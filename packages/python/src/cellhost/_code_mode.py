"""The two clients for scripts."""

import json
from collections.abc import Collection
from typing import Any, TypedDict

from typing_extensions import Self, Unpack

from ._options import Options, check_names
from ._result import Result
from ._runner import Runner
from ._script import DECLINED, Credentials, OnCall, OnOutput, Order, answer, resuming, starting
from ._threads import off_the_loop
from ._tools import Tools, toolbox_of


class RunOptions(TypedDict, total=False):
    session: str | None
    """Names a store in the ledger, which the script gets in place of the client's."""
    credentials: Credentials
    """Added to the client's, for this request."""
    on_output: OnOutput
    on_call: OnCall


class ResumeOptions(RunOptions, total=False):
    reason: str
    """The message that the declined calls throw."""
    rest_of_script: Collection[str]
    """The ids of the calls whose answer, yes or no, also covers the script's later calls to the same tool."""


class _Client:
    def __init__(self, tools: Tools = (), **options: Unpack[Options]):
        check_names(options, Options)
        self._toolbox, self._runner = toolbox_of(tools), Runner(options)

    @property
    def description(self) -> str:
        """For the model: the rules of a script, and the declarations of the tools."""
        return self._runner.describe(self._toolbox).description

    @property
    def input_schema(self) -> dict[str, Any]:
        """For the model: the JSON Schema of an object whose `source` is the script."""
        return dict(json.loads(self._runner.describe(self._toolbox).input_schema_json))

    @property
    def store(self) -> dict[str, Any]:
        """A copy of what scripts without a `session` have kept with store()."""
        return {key: json.loads(value) for key, value in dict(self._runner.store).items()}

    def _starting(self, source: str, options: RunOptions) -> Order:
        check_names(options, RunOptions)
        return Order(starting(source), self._toolbox, **options)

    def _resuming(self, token: str, approve: Collection[str], options: Any) -> Order:
        check_names(options, ResumeOptions)
        reason, lasting = options.pop("reason", DECLINED), options.pop("rest_of_script", ())
        if isinstance(approve, str) or isinstance(lasting, str):
            raise TypeError("approve and rest_of_script each take a list of the ids in paused.calls")
        answers = [answer(key, key in approve, reason, key in lasting) for key in dict.fromkeys((*approve, *lasting))]
        return Order(resuming(token, answers, reason), self._toolbox, **options)


class CodeMode(_Client):
    """Runs scripts that call `tools`. Those without a `session` share one store. Any thread may use it."""

    def run(self, source: str, **options: Unpack[RunOptions]) -> Result:
        """Runs a script until it ends or needs an approval. A script's failure is in the result, and is not raised.

        The callbacks get each printed item and each tool call as it comes, on the thread that called this.
        """
        return self._runner.run(self._starting(source, options))

    def resume(self, token: str, approve: Collection[str] = (), **options: Unpack[ResumeOptions]) -> Result:
        """Continues a paused script. The calls whose ids are in `approve` run, and the others throw `reason`.

        The first answer to a call stands. Resuming a token again runs nothing, and returns where its script stands.
        """
        return self._runner.run(self._resuming(token, approve, options))

    def close(self) -> None:
        """Stops running scripts, and the private host."""
        self._runner.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncCodeMode(_Client):
    """`CodeMode` for asyncio. Async tools run on the caller's loop, and cancelling a run cancels them."""

    async def run(self, source: str, **options: Unpack[RunOptions]) -> Result:
        """As `CodeMode.run`. The callbacks may be async."""
        return await self._runner.run_async(self._starting(source, options))

    async def resume(self, token: str, approve: Collection[str] = (), **options: Unpack[ResumeOptions]) -> Result:
        """As `CodeMode.resume`."""
        return await self._runner.run_async(self._resuming(token, approve, options))

    async def close(self) -> None:
        """Stops running scripts, and the private host."""
        await off_the_loop(self._runner.connection.close)

    async def __aenter__(self) -> Self:
        try:
            # Fetch it now, so that reading `description` does not block the loop.
            await off_the_loop(lambda: self.description)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
