"""Records torch's profiler trace of a serving rank's next steps, for `crossfeed trace`."""

import gzip
import tempfile
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.autograd import profiler

from crossfeed.core.errors import SetupError, format_seconds


@dataclass
class _Recording:
    steps: int
    profile: Any
    done: int = -1  # steps recorded; -1 until the profiler has started
    abandoned: bool = False
    ended: Future[None] = field(default_factory=Future)
    profiling: ExitStack = field(default_factory=ExitStack)
    step_span: ExitStack = field(default_factory=ExitStack)


class StepProfiler:
    """The profiler records only the thread that starts it, so the step thread starts and stops it, between steps."""

    def __init__(self) -> None:
        self._wanted: _Recording | None = None
        self._current: _Recording | None = None  # only the step thread uses it
        self._tracing = threading.Lock()

    def trace(self, steps: int, seconds: float, on_gpu: bool) -> bytes:
        """Returns the next steps' trace, as gzipped JSON. Raises SetupError unless they run within `seconds`."""
        profile = profiler.profile(use_kineto=True, use_device="cuda" if on_gpu else None)
        with self._tracing:
            self._wanted = recording = _Recording(steps, profile)
            try:
                recording.ended.result(seconds)
            except TimeoutError:
                if recording.done < steps:
                    raise SetupError(
                        f"it ran {max(recording.done, 0)} of {steps} steps in {format_seconds(seconds)}; "
                        "send requests while tracing"
                    ) from None
                recording.ended.result()  # the profiler is stopping
            finally:
                self._wanted, recording.abandoned = None, True
            with tempfile.TemporaryDirectory() as folder:
                profile.export_chrome_trace(str(file := Path(folder, "trace.json")))  # type: ignore[no-untyped-call]
                return gzip.compress(file.read_bytes(), compresslevel=1)

    def after_step(self) -> bool:
        """Returns whether it did anything."""
        if (recording := self._current or self._wanted) is None or recording.ended.done():
            return False
        self._current = recording
        try:
            self._advance(recording)
        except Exception as error:  # the profiler's failure must not end the group
            recording.ended.set_exception(error)
        if recording.ended.done():
            self._current = None
        return True

    @staticmethod
    def _advance(recording: _Recording) -> None:
        if recording.done < 0:
            recording.profiling.enter_context(recording.profile)
        recording.step_span.close()
        recording.done += 1
        if recording.done < recording.steps and not recording.abandoned:
            recording.step_span.enter_context(profiler.record_function(f"step {recording.done}"))
        else:
            recording.profiling.close()
            recording.ended.set_result(None)
