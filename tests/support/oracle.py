"""transformers' answers, in float32, for one sequence at a time."""

import pytest
import torch

TOLERANCE = 1e-3


class Judge:
    """Checks answers against a model. A subclass has `logits(tokens)`: [tokens, vocabulary], without a cache."""

    def logprobs(self, prompt, answer):
        """[len(answer), vocabulary]: the prediction for each token of the answer."""
        return self.logits([*prompt, *answer[:-1]])[len(prompt) - 1 :].log_softmax(-1)

    def check_greedy(self, prompt, answer, logprobs):
        """If each token is the best after those before it, the whole answer is the greedy one."""
        best = self.logprobs(prompt, answer).max(-1)
        assert list(answer) == best.indices.tolist()
        assert list(logprobs) == pytest.approx(best.values.tolist(), abs=TOLERANCE)

    def check_answer(self, prompt, answer):
        """For an SDK answer that asked for logprobs."""
        self.check_greedy(prompt, answer.token_ids, [entry.chosen.logprob for entry in answer.logprobs])

    def greedy(self, prompt, count):
        """Token ids and their logprobs."""
        tokens, logprobs = [], []
        for _ in range(count):
            best = self.logits([*prompt, *tokens])[-1].log_softmax(-1).max(-1)
            tokens.append(best.indices.item())
            logprobs.append(best.values.item())
        return tokens, logprobs


def auto_class(model):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    has_vision = hasattr(AutoConfig.from_pretrained(model), "vision_config")
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


class Oracle(Judge):
    def __init__(self, model):
        self.model, report = auto_class(model).from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    @torch.no_grad()
    def greedy(self, prompt, count):
        """From transformers' own `generate`."""
        options = {
            "do_sample": False,
            "eos_token_id": -1,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return output.sequences[0, len(prompt) :].tolist(), best.values.tolist()
