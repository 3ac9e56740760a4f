"""Sends a batch's requests, and waits out overloads and short outages."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from crossfeed import CrossfeedError, UnavailableError
from crossfeed.cluster.batch.input_file import BatchLine
from crossfeed.cluster.batch.output_file import BatchOutput
from crossfeed.cluster.bench.openai_client import HttpReply, OpenAiClient, error_message
from crossfeed.cluster.router.api.connections import file_limit, raise_file_limit

_OUTAGE_SECONDS = 120.0
_MAX_BACKOFF_SECONDS = 10.0
_SPARE_FILES = 64
_UNAVAILABLE = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)


class BatchRunner:
    def __init__(self, client: OpenAiClient, output: BatchOutput, on_result: Callable[[], None]) -> None:
        self._client, self._output, self._on_result = client, output, on_result
        self._succeeded = 0

    async def run(self, concurrency: int) -> None:
        """Raises CrossfeedError for what would fail every line: a wrong key, or a server that stays away."""
        lines, concurrency = iter(self._output.pending), min(concurrency, len(self._output.pending))
        raise_file_limit()
        if concurrency > (most := file_limit() - _SPARE_FILES):  # the lines beyond would look like an outage
            raise CrossfeedError(
                f"the limit of {file_limit()} open files allows a --concurrency of at most {most}"
            )
        async with self._client:
            self._check_key(
                await self._client.send("GET", "models")
            )  # a wrong URL fails here, without retries
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(concurrency):
                        workers.create_task(self._work(lines))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _work(self, lines: Iterator[BatchLine]) -> None:
        for line in lines:
            if line.error:
                self._output.write(line, None, {"code": "invalid_line", "message": line.error})
            else:
                await self._run_line(line)
            self._on_result()

    async def _run_line(self, line: BatchLine) -> None:
        reply = await self._send(line)
        if isinstance(reply, UnavailableError):
            return self._output.write(line, None, {"code": "unavailable", "message": str(reply)})
        try:
            body = json.loads(reply.body)
        except ValueError:
            body = None
        request_id = reply.headers.get("x-request-id", "")
        response = {"status_code": reply.status, "request_id": request_id, "body": body}
        if reply.status != HTTPStatus.OK:
            error = {"code": f"http_{reply.status}", "message": error_message(reply.body)}
            return self._output.write(line, response, error)
        if body is None:
            raise CrossfeedError(f"{self._client.url}{line.url} does not answer with JSON")
        self._succeeded += 1
        self._output.write(line, response, None)

    async def _send(self, line: BatchLine) -> HttpReply | UnavailableError:
        """Retries an overload for ever. If only this line finds the server unavailable, that is its result."""
        backoff, outage = 0.1, None
        while True:
            try:
                reply = await self._client.send("POST", line.url.removeprefix("/v1/"), line.body)
                self._check_key(reply)
                if reply.status in _UNAVAILABLE:
                    raise UnavailableError(f"{self._client.url} is unavailable: {error_message(reply.body)}")
                if reply.status != HTTPStatus.TOO_MANY_REQUESTS:
                    return reply
                outage = None
                if (hint := reply.headers.get("retry-after-ms", "")).isdecimal():
                    backoff = max(backoff, int(hint) / 1000)
            except UnavailableError as error:
                since, succeeded = outage = outage or (time.monotonic(), self._succeeded)
                if time.monotonic() - since >= _OUTAGE_SECONDS:
                    if self._succeeded == succeeded:
                        raise
                    return error
            await asyncio.sleep(backoff * random.uniform(1, 1.5))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _check_key(self, reply: HttpReply) -> None:
        if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise CrossfeedError(f"{self._client.url} answered {reply.status}: {error_message(reply.body)}")
