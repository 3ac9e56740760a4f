"""A replica's first rank, which also samples."""

import torch

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.model import LoadedModel
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import NO_PROCESS_GROUPS, ProcessGroups
from crossfeed.workers.native.runner.model_runner import ModelRunner, Predictions
from crossfeed.workers.native.runner.rejection_sampler import Verification
from crossfeed.workers.native.runner.sampler import Masks, Sampled, Sampler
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

    @torch.inference_mode()
    def sample(
        self, plan: ScheduledBatch, step: Step, predictions: Predictions | None, masks: Masks | None = None
    ) -> Sampled:
        """Takes what `forward` returned. Steps must be sampled in the order in which they were launched."""
        if not step.tokens:
            self._follow_up(step)
            return self._sampler.skip()
        logits, scores, packed = predictions or self._receive_predictions(step)
        verification = None
        if plan.drafts or plan.unverified_drafts:
            verification = Verification(plan, packed, masks.barred if masks else (), self._copier)
        sampled = self._sampler.sample(logits, plan.work, self._inputs.outcomes, masks, verification)
        self._follow_up(step)
        if self._drafting:
            sampled = sampled._replace(drafts=self._copier.download(self._inputs.outcomes.drafts.T.clone()))
        if scores is None:
            return sampled
        return sampled._replace(scores=self._copier.download(scores), scored=plan.scored)

    def launch(self, plan: ScheduledBatch, shape: StepShape) -> Sampled:
        """A whole step, with no grammar."""
        step = self.describe(plan, shape)
        return self.sample(plan, step, self.forward(step))

    def dummy_run(self, plan: ScheduledBatch, shape: StepShape) -> None:
        self.launch(plan, shape).download.wait()  # made-up state need not give finite logits

    def _receive_predictions(self, step: Step) -> Predictions:
        assert self._back is not None
        device, vocab_size = self._copier.device, self.model.vocab_size
        logits = torch.empty(step.predictions, vocab_size, dtype=self.model.dtype, device=device)
        self._back.receive(logits, sender=1)
        packed = self._inputs.pack(step)
        if not step.scored:
            return Predictions(logits, None, packed)
        width = 1 + 2 * min(step.top_count, vocab_size)
        scores = torch.empty(len(step.scored), width, dtype=torch.float32, device=device)
        return Predictions(logits, self._back.receive(scores, sender=1), packed)
