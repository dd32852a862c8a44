"""What a feed-forward's gate, up and down are called."""

USUAL = ("gate_proj", "up_proj", "down_proj")
MIXTRAL = ("w1", "w3", "w2")
# The projections before the activation, then down. A single first one holds gate and up together.
GATED = (USUAL, MIXTRAL, ("gate_up_proj", "down_proj"), ("w13", "w2"))
UNGATED = (("up_proj", "down_proj"), ("w1", "w2"))
