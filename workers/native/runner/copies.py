"""Non-blocking copies between host and device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from crossfeed.models.platform import Platform


class Copier:
    def __init__(self, platform: Platform) -> None:
        self.device = platform.device
        self._asynchronous = platform.asynchronous

    def upload(self, values: Any, dtype: DTypeLike = np.int32) -> Tensor:
        host = torch.from_numpy(np.asarray(values, dtype=dtype))
        # torch keeps pinned memory alive until the copy has run.
        return host.pin_memory().to(self.device, non_blocking=True) if self._asynchronous else host

    def download(self, *tensors: Tensor) -> "Download":
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if not self._asynchronous:
            return Download(copies, None)
        done = torch.Event(self.device)
        done.record()
        return Download(copies, done)


class Download:
    def __init__(self, copies: list[Tensor], done: torch.Event | None) -> None:
        self._copies = copies
        self._done = done

    def tensors(self) -> list[Tensor]:
        """Returns the host's copies, once everything queued before the download has run."""
        if self._done is not None:
            self._done.synchronize()
        return self._copies

    def wait(self) -> list[Any]:
        """Returns `tensors` as nested lists."""
        return [copy.tolist() for copy in self.tensors()]
