"""The kernels together, on every family's tiny checkpoint and in every quantised format."""

import functools

import pytest
import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.models.batch import Batch, Span
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.state_pool import StatePool
from tests.support.quantised import FORMATS, write_quantised
from tests.support.tiny import CONFIGS, MAX_CONTEXT, RELATIVES, VOCAB_SIZE, draw, write_config, write_tensors

pytestmark = pytest.mark.gpu
FAMILIES = CONFIGS | RELATIVES
PAGE_SIZE = 128
STEPS = [[(0, 1), (0, 123), (0, 140)], [(1, 1), (123, 1), (140, 113)], [(2, 1), (124, 1), (253, 1)]]


def write_model(name, folder):
    """The model's own outline names the tensors, so the version of transformers does not matter."""
    if name in FORMATS:
        return write_quantised(FORMATS[name], write_model(FORMATS[name].family, folder), folder).quantised
    config, generator = FAMILIES[name], torch.Generator().manual_seed(0)
    shapes = Checkpoint(write_config(folder, config)).tensor_shapes()
    return write_tensors(folder, config, {key: draw(key, shapes[key], config, generator) for key in shapes})


class Sequences:
    """A model with room for some sequences, on scattered pages. State that was never written is NaN."""

    def __init__(self, folder, dtype, device, slots):
        self.model = Checkpoint(folder).load(dtype, torch.device(device), SingleRank())
        pages, layout = slots * MAX_CONTEXT // PAGE_SIZE, StateLayout(self.model.states, PAGE_SIZE)
        self.pool = StatePool(layout, pages, torch.device(device), rings=slots)
        self.pool.memory.fill_(255)
        self.page_table = torch.randperm(pages, dtype=torch.int32, device=device).view(slots, -1)
        self.indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)

    def batch(self, sequences):
        """sequences: (position, length) for each slot, decodes first."""
        spans, rows = [], []
        for slot, (start, length) in enumerate(sequences):
            spans.append(Span(len(rows), length, slot, start))
            rows += [
                ((at * at + 37 * slot + at // 7) % (VOCAB_SIZE - 4) + 4, at, slot)
                for at in range(start, start + length)
            ]
        chunks = tuple(span for span in spans if span.length > 1)
        return Batch(
            *self.indices(rows).T.contiguous(),
            decodes=len(spans) - len(chunks),
            chunks=chunks,
            chunk_table=self.indices(chunks).view(-1, 4),
            page_table=self.page_table,
            state=self.pool.views,
            num_tokens_across_dp=(len(rows),),
        )

    def logits(self, batch):
        return self.model.network.logits(self.model.network.hidden_states(batch))


def assert_same_logprobs(on_gpu, on_cpu):
    torch.testing.assert_close(on_gpu.log_softmax(-1).cpu(), on_cpu.log_softmax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
@torch.inference_mode()
def test_float32_logprobs_match_the_cpus_also_in_a_graph(tmp_path, name):
    folder = write_model(name, tmp_path)
    gpu, cpu = (Sequences(folder, "float32", device, slots=3) for device in ("cuda", "cpu"))
    for sequences in STEPS:
        batch = gpu.batch(sequences)
        assert_same_logprobs(gpu.logits(batch), cpu.logits(cpu.batch(sequences)))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = gpu.logits(batch)
    for _ in range(5):  # into new pages, and past the end of compressed groups
        sequences = [(position + 1, 1) for position, _ in sequences]
        step = gpu.batch(sequences)
        batch.token_ids.copy_(step.token_ids)
        batch.positions.copy_(step.positions)
        graph.replay()
        assert_same_logprobs(logits, cpu.logits(cpu.batch(sequences)))


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
@torch.inference_mode()
def test_bfloat16_strays_from_float32_about_as_far_as_on_the_cpu(tmp_path, name):
    """Sixteen bits take other kernels. Rounding changes some rows' experts, so only the typical row counts."""
    folder = write_model(name, tmp_path)

    def logprobs(dtype, device):
        model = Sequences(folder, dtype, device, slots=3)
        steps = [*STEPS, *([(position, 1)] for position in range(3, 20))]  # a lone token takes the GEMV
        return [model.logits(model.batch(sequences)).float().log_softmax(-1).cpu() for sequences in steps]

    exact = logprobs("float32", "cpu")

    def typical_errors(device):
        errors = [(a - b).abs().mean(-1) for a, b in zip(logprobs("bfloat16", device), exact, strict=True)]
        assert torch.cat(errors).isfinite().all()
        return torch.stack(
            [torch.cat(some).median() for some in (errors[: len(STEPS)], errors[len(STEPS) :])]
        )

    assert (typical_errors("cuda") < 3 * typical_errors("cpu")).all()
