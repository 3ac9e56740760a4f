"""How the stand-ins move rows."""

from typing import NamedTuple

import torch
import torch.distributed as dist


class Delivery(NamedTuple):
    parts: list  # each of what was sent, for the tokens that chose an expert here, by sender
    origins: list  # (rank, token) of each row
    tokens: int  # that this rank sent


def everyones(group, value):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def deliver(group, slots, expert_ids, *parts):
    """Each token goes once to each rank that has any of its experts. `expert_ids` comes back as the first part."""
    assert expert_ids.min() >= -1 and expert_ids.max() < slots * group.size()
    for row in expert_ids.tolist():
        chosen = [expert for expert in row if expert >= 0]
        assert len(set(chosen)) == len(chosen), "a token's experts must be distinct"
    parts = (expert_ids, *parts)
    assert all(part.dim() == 2 and part.is_contiguous() and len(part) == len(expert_ids) for part in parts)
    sent = everyones(group, (expert_ids.numpy(), [part.view(torch.uint8).numpy() for part in parts]))
    masks = [(ids // slots == group.rank()).any(1) for ids, _ in sent]
    arrived = [
        torch.cat(
            [torch.from_numpy(theirs[n])[mask] for (_, theirs), mask in zip(sent, masks, strict=True)]
        ).view(part.dtype)
        for n, part in enumerate(parts)
    ]
    origins = [(rank, int(token)) for rank, mask in enumerate(masks) for token in mask.nonzero()[0]]
    return Delivery(arrived, origins, len(expert_ids))


def add_up(group, delivery, outputs):
    """Without weights, as all three libraries' usual kernels do."""
    assert outputs.dtype == torch.bfloat16 and outputs.dim() == 2 and outputs.is_contiguous()
    assert len(outputs) >= len(delivery.origins)
    total = torch.zeros(delivery.tokens, outputs.shape[1])
    for origins, rows in everyones(group, (delivery.origins, outputs.float().numpy())):
        for (rank, token), row in zip(origins, rows, strict=False):
            if rank == group.rank():
                total[token] += torch.from_numpy(row)
    return total.bfloat16()


def padded(rows, capacity, filler=torch.nan):
    assert len(rows) <= capacity, "more rows arrived than there is room for"
    rubbish = torch.full((capacity - len(rows), rows.shape[1]), float(filler)).to(rows.dtype)
    return torch.cat([rows.view(torch.uint8), rubbish.view(torch.uint8)]).view(rows.dtype)


def same_everywhere(group, *values):
    assert len(set(everyones(group, values))) == 1, f"the ranks must agree on {values}"
