"""How far a server's bfloat16 logprobs are from float32, beside how far transformers' own bfloat16 is."""

from concurrent.futures import ThreadPoolExecutor

import torch
from tokenizers import Tokenizer

TOPICS = ["the sea", "a sorting algorithm", "bread", "the Moon", "chess", "a city", "inflation", "winter"]


def logprob_errors(server, folder):
    """Mean absolute errors over 1,024 sampled tokens: the server's, and transformers' in bfloat16."""
    from transformers import AutoModelForCausalLM

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompts = [tokenizer.encode(f"Here is a long essay about {topic}.\n\n").ids for topic in TOPICS]

    def sample(seed):
        options = {"max_tokens": 128, "temperature": 0.8, "ignore_eos": True, "logprobs": 0}
        return server.client.generate(prompts[seed], seed=seed, **options)

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(sample, range(len(prompts))))

    @torch.no_grad()
    def reference(dtype):
        model, chosen = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda(), []
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = torch.tensor([*prompt, *answer.token_ids], device="cuda")
            logprobs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
            chosen.append(logprobs.gather(1, tokens[1:, None])[len(prompt) - 1 :, 0].cpu())
        return torch.cat(chosen)

    served = torch.tensor([entry.chosen.logprob for answer in answers for entry in answer.logprobs])
    exact = reference(torch.float32)
    errors = [float((each - exact).abs().mean()) for each in (served, reference(torch.bfloat16))]
    print("Mean logprob error: {:.4f} served, {:.4f} in transformers".format(*errors))
    return errors
