"""A replica's first rank, which also samples."""

import torch

from crossfeed.core.limits import SchedulerLimits
from crossfeed.core.sequence import Plan
from crossfeed.core.step_shape import StepShape
from crossfeed.models.model import Model
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import ALONE, ProcessGroups
from crossfeed.workers.native.sampler import Masks, Sampled, Sampler
from crossfeed.workers.native.stage import Predictions, Stage
from crossfeed.workers.native.step import Step
from crossfeed.workers.native.verification import Verification


class Runner(Stage):
    def __init__(
        self,
        model: Model,
        pool: StatePool,
        limits: SchedulerLimits,
        platform: Platform,
        groups: ProcessGroups = ALONE,
    ) -> None:
        super().__init__(model, pool, limits, platform, groups)
        self._sampler = Sampler(limits.max_running + 1, model.vocab_size, self._copier)

    @torch.inference_mode()
    def sample(
        self, plan: Plan, step: Step, predictions: Predictions | None, masks: Masks | None = None
    ) -> Sampled:
        """Takes what `forward` returned. Steps must be sampled in the order in which they were launched."""
        if not step.tokens:
            self._follow_up(step)
            return self._sampler.skip()
        logits, scores, packed = predictions or self._receive_predictions(step)
        verification = None
        if plan.drafts or plan.doubts:
            verification = Verification(plan, packed, masks.barred if masks else (), self._copier)
        sampled = self._sampler.sample(logits, plan.work, self._inputs.outcomes, masks, verification)
        self._follow_up(step)
        if self._drafting:
            sampled = sampled._replace(drafts=self._copier.download(self._inputs.outcomes.drafts.T.clone()))
        if scores is None:
            return sampled
        return sampled._replace(scores=self._copier.download(scores), scored=plan.scored)

    def launch(self, plan: Plan, shape: StepShape) -> Sampled:
        """A whole step, with no grammar."""
        step = self.describe(plan, shape)
        return self.sample(plan, step, self.forward(step))

    def rehearse(self, plan: Plan, shape: StepShape) -> None:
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
