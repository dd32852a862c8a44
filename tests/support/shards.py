"""Every rank's part of a layer, in one process."""

from moefuse import formats
from moefuse.formats import FLOAT_ACTIVATIONS
from moefuse.layers import sharding
from moefuse.spec import Shard


def parts_of(layer, ranks, by_expert=False):
    def read(run, cut):
        return tuple(
            None if weight is None else formats.map_tensors(weight, lambda tensor: tensor[run])
            for weight in layer.stored
        )

    unit = formats.column_unit([formats.format_of(layer.stored[2]).group_size], layer.up.shape[1])
    biases = tuple(layer.biases.get(f"{name}_bias") for name in ("gate", "up", "down"))
    whole = sharding.WholeExperts(read, layer.count, layer.up.shape[1], unit, biases)
    device, activation = formats.values_of(layer.stored[1]).device, layer.activation
    return [
        sharding.shard_experts(
            whole, Shard(rank, ranks, by_expert), device, activation, FLOAT_ACTIVATIONS
        )
        for rank in range(ranks)
    ]
