"""The bookkeeping of a batch, whose workers are threads or tasks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from crossfeed import _errors as errors
from crossfeed._requests import PreparedRequest
from crossfeed._types import Answer

# Every other request would end in the same way, some of them only after all their retries.
_FATAL_ERRORS = (
    errors.UnavailableError,
    errors.AuthenticationError,
    errors.PermissionDeniedError,
    errors.NotFoundError,
)

_Input = TypeVar("_Input")


class BatchRun:
    def __init__(
        self, inputs: Iterable[_Input], to_request: Callable[[_Input], PreparedRequest], concurrency: int
    ) -> None:
        if isinstance(inputs, str | bytes | Mapping):
            raise errors.InvalidRequestError(f"a batch must be a list, not a {type(inputs).__name__}")
        if concurrency < 1:
            raise errors.InvalidRequestError(f"concurrency must be 1 or more, not {concurrency}")
        self._waiting = deque(enumerate(map(to_request, inputs)))
        self._results: dict[int, Answer | errors.CrossfeedError] = {}
        self.workers = min(concurrency, len(self._waiting))

    def take(self) -> Iterator[tuple[int, PreparedRequest]]:
        """Yields waiting requests. Each worker has its own iterator, and each request goes to only one."""
        while True:
            try:
                yield self._waiting.popleft()
            except IndexError:
                return

    def record(self, index: int, result: Answer | errors.CrossfeedError) -> None:
        self._results[index] = result
        if isinstance(result, _FATAL_ERRORS):
            for skipped, _ in self.take():
                self._results[skipped] = result

    def answers(self) -> list[Answer]:
        results = [self._results[index] for index in range(len(self._results))]
        answers = [result for result in results if isinstance(result, Answer)]
        if len(answers) < len(results):
            index, first = next(item for item in enumerate(results) if not isinstance(item[1], Answer))
            error = errors.BatchError(
                f"{len(results) - len(answers)} of {len(results)} requests failed. At index {index}: {first}"
            )
            error.results = results
            raise error
        return answers
