import torch

from crossfeed.core.scheduler.sequence import REJECTED
from crossfeed.models.kernels.verify_drafts import rejection_sample


def test_drafts_are_accepted_up_to_the_first_that_is_wrong_or_barred(harness):
    def tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=harness.device)

    # All of 16 are right; the second of three is wrong; the second of two is barred; a chunk has none.
    sequences = tensor([[0, 16, 16, 4], [17, 3, 3, 1], [21, 2, 1, 2], [24, 0, 0, 0]])
    sampled = tensor([range(1, 26), [1] * 24 + [0]])
    token_ids = tensor([0 if row == 19 else row for row in range(24)])
    expected = sampled.clone()
    expected[0, [19, 20, 23]] = REJECTED
    for verify in (rejection_sample.__wrapped__, harness.triton(rejection_sample)):
        table = tensor([[9] * 5] * 3)
        assert torch.equal(verify(sampled, token_ids, sequences, table[:2]), expected)
        assert table.tolist() == [[0, 2, 1, 9, 0], [25, 19, 23, 9, 17], [9] * 5]
