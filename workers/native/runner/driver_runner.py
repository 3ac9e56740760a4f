"""The model runner of a replica's driver rank, which also samples."""

import torch

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.model import LoadedModel
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import NO_PROCESS_GROUPS, ProcessGroups
from crossfeed.workers.native.runner.model_runner import ModelRunner, Predictions, runs_kernels
from crossfeed.workers.native.runner.rejection_sampler import RejectionSampler
from crossfeed.workers.native.runner.sampler import GrammarMasks, Sampled, Sampler
from crossfeed.workers.native.runner.step import Step


class DriverRunner(ModelRunner):
    def __init__(
        self,
        model: LoadedModel,
        pool: StatePool,
        limits: SchedulerLimits,
        platform: Platform,
        groups: ProcessGroups = NO_PROCESS_GROUPS,
    ) -> None:
        super().__init__(model, pool, limits, platform, groups)
        self._sampler = Sampler(limits.max_running + 1, model.vocab_size, self._copier)

    @runs_kernels
    def sample(
        self,
        batch: ScheduledBatch,
        step: Step,
        predictions: Predictions | None,
        masks: GrammarMasks | None = None,
    ) -> Sampled:
        """Samples from what `forward` returned. Steps must be sampled in the order in which they were launched."""
        if not step.tokens:
            self._after_sampling(step)
            return self._sampler.skip()
        logits, prompt_logprobs, packed = predictions or self._receive_predictions(step)
        verifier = None
        if batch.drafts or batch.unverified_drafts:
            verifier = RejectionSampler(batch, packed, masks.disallowed if masks else (), self._copier)
        sampled = self._sampler.sample(logits, batch.work, self._inputs.last_tokens, masks, verifier)
        self._after_sampling(step)
        if self._proposer:
            drafts = self._inputs.last_tokens.drafts.T.clone()
            sampled = sampled._replace(drafts=self._copier.download(drafts))
        if prompt_logprobs is None:
            return sampled
        return sampled._replace(prompt_logprobs=self._copier.download(prompt_logprobs), scored=batch.scored)

    def launch(self, batch: ScheduledBatch, shape: StepShape) -> Sampled:
        """Runs a step's forward pass and sampling, with no grammar."""
        step = self.describe(batch, shape)
        return self.sample(batch, step, self.forward(step))

    def dummy_run(self, batch: ScheduledBatch, shape: StepShape) -> None:
        self.launch(batch, shape).download.wait()  # dummy inputs need not give finite logits

    def _receive_predictions(self, step: Step) -> Predictions:
        assert self._pp_logits is not None
        device, vocab_size = self._copier.device, self.model.vocab_size
        logits = torch.empty(step.predictions, vocab_size, dtype=self._pp_logits_dtype, device=device)
        self._pp_logits.receive(logits, sender=1)
        packed = self._inputs.pack(step)
        if not step.scored:
            return Predictions(logits, None, packed)
        width = 1 + 2 * min(step.top_count, vocab_size)
        prompt_logprobs = torch.empty(len(step.scored), width, dtype=torch.float32, device=device)
        return Predictions(logits, self._pp_logits.receive(prompt_logprobs, sender=1), packed)
