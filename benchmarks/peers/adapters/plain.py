"""DeepSeek-V3's routing as a model's own code would write it, in eager PyTorch.

moefuse's reference would be an unfair peer: it sorts whole rows to settle ties.
"""

import torch
from torch import Tensor

from moefuse import Routing


def route(logits: Tensor, rule: Routing, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    ranking = (scores + bias).view(len(logits), rule.groups, -1)
    strength = ranking.topk(2, sorted=False).values.sum(-1)
    kept = strength.topk(rule.top_groups, sorted=False).indices
    dropped = torch.ones_like(strength, dtype=torch.bool).scatter_(1, kept, False)
    ranking = ranking.masked_fill_(dropped[..., None], -torch.inf).flatten(1)
    ids = ranking.topk(rule.top_k, sorted=False).indices
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * rule.routed_scale, ids
