"""Plain PyTorch in float32: the definition of correct. Slow, and only ever used when forced."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from moefuse import formats
from moefuse.backends.interface import Backend, Bank, Layout, Packed
from moefuse.formats import Weight
from moefuse.spec import Activation, Routing, drops_groups


def activate(activation: Activation, gate: Tensor, up: Tensor | None) -> Tensor:
    """Without `up`, the expert has one projection, which takes the place of `gate`."""
    if activation.limit is not None:
        gate = gate.clamp(max=activation.limit)
        up = None if up is None else up.clamp(-activation.limit, activation.limit)
    if activation.kind == "relu2":
        gate = gate.relu().square()
    elif activation.kind in ("gelu", "gelu_tanh"):
        gate = functional.gelu(gate, approximate="none" if activation.kind == "gelu" else "tanh")
    else:
        gate = gate * torch.sigmoid(activation.alpha * gate)
    if up is None:
        return gate
    return gate * (up + 1 if activation.kind == "gpt_oss" else up)


def look_up(ids: Tensor, table: Tensor | None) -> Tensor:
    """Each id's entry in the table, or -1 where it has none."""
    if table is None:
        return ids
    return table[ids.clamp(0, len(table) - 1)].where((ids >= 0) & (ids < len(table)), -1)


def _best_first(values: Tensor) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices


def _without_nan(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), -math.inf)


def _in_dropped_group(ranking: Tensor, routing: Routing) -> Tensor:
    grouped = ranking.unflatten(-1, (routing.groups, -1))
    strength = grouped.topk(2 if routing.group_score == "top2_sum" else 1).values.sum(-1)
    dropped = _best_first(_without_nan(strength)).argsort(-1) >= (routing.top_groups or 0)
    return dropped[..., None].expand_as(grouped).flatten(-2)


def _apart(weight: Packed, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """PyTorch's arithmetic changes with the batch, so batch-invariant tokens go one at a time."""
    if not weight.layout.batch_invariant:
        return [tensors]
    return zip(*(tensor.split(1) for tensor in tensors), strict=True)


class Reference(Backend):
    name = "reference"
    description = "PyTorch reference"

    def activation_elements(self, device: torch.device) -> tuple[str, ...]:
        return "fp8", "int8", "float"

    def pack(self, weight: Weight, layout: Layout) -> Tensor:
        parts: list[Tensor | None] = [formats.values_of(weight)]
        if not isinstance(weight, Tensor):
            parts += [weight.scales, weight.zeros, weight.global_scale]
        present = [part.contiguous() for part in parts if part is not None]
        return torch.cat(
            [part.flatten().view(torch.uint8).view(len(part), -1) for part in present], 1
        )

    def unpack(self, data: Tensor, layout: Layout) -> Weight:
        def take(start: int, dtype: torch.dtype, width: int) -> Tensor:
            size = layout.parts * layout.rows * width * dtype.itemsize
            flat = data[:, start : start + size].flatten().clone()
            return flat.view(dtype).view(len(data), layout.parts, layout.rows, width)

        format = layout.format
        if format.scale_type is None:
            return take(0, getattr(torch, format.element), layout.columns)
        groups = -(-layout.columns // (format.group_size or layout.columns))
        codes = take(0, torch.uint8, layout.columns)
        scales = take(codes[0].nbytes, getattr(torch, format.scale_type), groups)
        zeros_start = codes[0].nbytes + scales[0].nbytes
        zeros = take(zeros_start, torch.uint8, groups) if format.has_zeros else None
        global_scale = None
        if format.has_global_scale:
            global_scale = take(data.shape[1] - 4 * layout.parts * layout.rows, torch.float32, 1)
        return formats.assemble(format, codes, scales, zeros, global_scale)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        if bias is not None:
            ranking = _without_nan(scores + bias)
        else:  # logits rank as their scores do, and never saturate into a tie
            ranking = _without_nan(scores if drops_groups(routing) else logits)
        order = _best_first(ranking)
        if drops_groups(routing):
            dropped = _in_dropped_group(ranking, routing).gather(1, order)
            order = order.gather(1, _best_first(~dropped))
        ids = order[:, : routing.top_k]
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + routing.epsilon)
        return weights * routing.routed_scale, ids.int().contiguous()

    def experts(
        self,
        x: Tensor,
        bank: Bank,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        for rows, *chosen, result in _apart(bank.down, x, weights, look_up(ids, expert_map), out):
            result.copy_(self._weighted_sum(rows, bank, *chosen))

    def _weighted_sum(self, x: Tensor, bank: Bank, weights: Tensor, ids: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            if 0 <= expert < len(bank.down.data):
                tokens, choices = (ids == expert).nonzero(as_tuple=True)
                first, *up = self._product(x[tokens], bank.gate_up, expert)
                hidden = activate(bank.activation, first, up[0] if up else None)
                (y,) = self._product(hidden, bank.down, expert)
                total.index_add_(0, tokens, y * weights[tokens, choices, None].float())
        return total

    def moe(
        self,
        x: Tensor,
        bank: Bank,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        for rows, scores, result in _apart(bank.down, x, logits, out):
            super().moe(rows, bank, scores, routing, bias, expert_map, result)

    def products(self, x: Tensor, weight: Packed, ids: Tensor, out: Tensor) -> None:
        out.zero_()
        for expert in ids.unique().tolist():
            if 0 <= expert < len(weight.data):
                out[ids == expert] = self._product(x[ids == expert], weight, expert)[0].to(out)

    def linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        for rows, result in _apart(weight, x, out):
            result.copy_(self._product(rows.clone(), weight, 0)[0])  # alignment moves the sums too

    def _product(self, x: Tensor, weight: Packed, expert: int) -> Tensor:
        """[parts, T, rows]"""
        layout = weight.layout
        x = x if weight.order is None else x[:, weight.order[expert]]
        x = formats.round_activations(x, layout.activations)
        y = x @ formats.dequantize(self.unpack(weight.data[expert, None], layout))[0].mT
        if weight.bias is None:
            return y
        return y + weight.bias.view(-1, layout.parts, 1, layout.rows)[expert]


def create(name: str) -> Backend:
    return Reference()
