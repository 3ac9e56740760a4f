"""Runs a Triton kernel beside its reference implementation."""

import importlib
from dataclasses import dataclass

import torch

from crossfeed.models.batch import Batch, Span

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class KernelHarness:
    device: str
    dtype: torch.dtype

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def triton(self, kernel):
        module = kernel.__module__.replace(".kernels.", ".kernels.triton.")
        return getattr(importlib.import_module(module), kernel.__name__)

    def reference(self, kernel, *args):
        """Runs the reference implementation in float32, on copies."""
        return kernel.__wrapped__(*(_float32_copy(arg) for arg in args))

    def assert_close(self, actual, expected):
        tolerance = _TOLERANCES[self.dtype]
        assert actual.dtype == self.dtype
        torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)

    def assert_agree(self, kernel, *args):
        expected = self.reference(kernel, *args)
        assert expected.isfinite().all()
        self.assert_close(self.triton(kernel)(*args), expected)

    def batch(self, decodes, chunks, page_size, first_page=0, stride=1):
        """decodes: positions; chunks: (position, length). Returns the batch and the number of pages it uses."""
        sequences = [(position, 1) for position in decodes] + list(chunks)
        needs = [(position + (length - 1) * stride) // page_size + 1 for position, length in sequences]
        page_table = torch.full((len(sequences), max(needs) + 1), 2**30)  # unused entries lead nowhere
        shuffled = (first_page + torch.randperm(sum(needs))).split(needs)
        spans, positions, slots = [], [], []
        for (position, length), pages, slot in zip(
            sequences, shuffled, torch.randperm(len(sequences)).tolist(), strict=True
        ):
            page_table[slot, : len(pages)] = pages
            spans.append(Span(len(positions), length, slot, position))
            positions += range(position, position + length * stride, stride)
            slots += [slot] * length
        long = tuple(spans[len(decodes) :])
        batch = Batch(
            token_ids=self._indices([0] * len(positions)),
            positions=self._indices(positions),
            slots=self._indices(slots),
            decodes=len(decodes),
            chunks=long,
            chunk_table=self._indices([field for span in long for field in span]).view(-1, 4),
            page_table=page_table.to(self.device, torch.int32),
            state={},
            num_tokens_across_dp=(len(positions),),
            stride=stride,
        )
        return batch, sum(needs)

    def _indices(self, values):
        """Aligned to 4 bytes only, as the engine's are."""
        return torch.tensor([0, *values], dtype=torch.int32, device=self.device)[1:]


def _float32_copy(arg):
    if torch.is_tensor(arg) and arg.is_floating_point():
        return arg.to(torch.float32, copy=True)
    return arg
