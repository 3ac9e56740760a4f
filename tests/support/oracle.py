"""transformers' answers, in float32, for one sequence at a time."""

import pytest
import torch

TOLERANCE = 1e-3


class Oracle:
    def __init__(self, model):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @torch.no_grad()
    def logprobs(self, prompt, answer):
        """[len(answer), vocabulary]: the prediction for each token of the answer, without a cache."""
        logits = self._model(torch.tensor([[*prompt, *answer[:-1]]]), use_cache=False).logits
        return logits[0, len(prompt) - 1 :].log_softmax(-1)

    def check_greedy(self, prompt, answer, logprobs):
        """If each token is the best after those before it, the whole answer is the greedy one."""
        best = self.logprobs(prompt, answer).max(-1)
        assert list(answer) == best.indices.tolist()
        assert list(logprobs) == pytest.approx(best.values.tolist(), abs=TOLERANCE)

    def check_answer(self, prompt, answer):
        """For an SDK answer that asked for logprobs."""
        self.check_greedy(prompt, answer.token_ids, [entry.chosen.logprob for entry in answer.logprobs])

    @torch.no_grad()
    def greedy(self, prompt, count):
        """Token ids and their logprobs, from transformers' own `generate`."""
        options = {
            "do_sample": False,
            "eos_token_id": -1,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        ids = torch.tensor([prompt])
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return output.sequences[0, len(prompt) :].tolist(), best.values.tolist()
