"""Makes sampling noise a function of the seed and the position, so that a resumed answer does not change.

vLLM's second model runner, the only one in 0.35, does that itself. The first keeps a running generator for
each request, and on a CPU it crashes as it tries to rewind one after a chunk of a prompt.
"""

from typing import Any

import torch


class _OneUseGenerator(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        return self


def seed_by_position(runner: Any) -> None:
    if not hasattr(getattr(runner, "input_batch", None), "generators"):
        return
    sample_tokens = runner.sample_tokens

    def reseed_and_sample(grammar_output: object) -> object:
        batch = runner.input_batch
        for row in batch.generators:
            seed = runner.requests[batch.req_ids[row]].sampling_params.seed
            batch.generators[row] = _OneUseGenerator(runner.device)
            batch.generators[row].manual_seed(hash((seed, int(batch.num_tokens_no_spec[row]))))
        return sample_tokens(grammar_output)

    runner.sample_tokens = reseed_and_sample
