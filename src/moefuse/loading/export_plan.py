"""The names and the form in which plain transformers reads a quantized model right, if any."""

from collections.abc import Sequence
from typing import Any

from moefuse.checkpoints import Checkpoint, Weights
from moefuse.checkpoints.export.compressed_tensors import stated_group_size
from moefuse.checkpoints.layouts import FLOATS, QUANTIZED_PARTS
from moefuse.checkpoints.spellings import MIXTRAL, USUAL
from moefuse.formats import Scheme
from moefuse.hf import internals
from moefuse.hf.stock_models import stock_models
from moefuse.loading.builder import experts_shape
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline


class ExportPlan:
    """Tensors keep their names on disk, which other engines look for, if transformers finds them.

    `obstacle` says why transformers cannot run the result, and is None if it can.
    """

    def __init__(
        self, checkpoint: Checkpoint, outline: Outline, weights: Weights, options: Options
    ) -> None:
        self._weights, self._models = weights, stock_models(checkpoint, outline.skeleton)
        self.obstacle = None if self._models else "it cannot build this model"
        self._linears: dict[str, str] = {}
        self._experts: dict[str, tuple[str, Sequence[str]]] = {}
        self._expert_groups: set[int | None] = set()
        recipe, head = options.recipe, outline.skeleton.get_output_embeddings()
        feed_forward = recipe.feed_forward
        assert feed_forward is not None
        modules: dict[str, Any] = outline.inner | {outline.head: head}
        for name, stock in modules.items():
            if internals.is_experts(stock):
                self._add_experts(name, stock, feed_forward)
            elif scheme := recipe.head if stock is head else recipe.inner_scheme(name):
                self._add_linear(name, stock, scheme)
        self.tables = [  # it cannot join a table's shards in a quantized model, so we do
            weights.table(name, (each.num_embeddings, each.embedding_dim))
            for name, each in outline.host_tables.items()
        ]
        if any(table.dtype not in FLOATS for table in self.tables):
            self._note("it would leave out the scale of an FP8 table")
        self._check_kept_tensors(checkpoint.quantization_fields is not None)
        if len(self._expert_groups) > 1:
            self._note("it reads all experts with one group size, and here their widths need two")
        has_zeros = bool(self._experts) and not feed_forward.symmetric
        if has_zeros and options.quantize != "int4":  # a spelled-out scheme's format is fixed
            self._note("it reads no experts with zero points; use int4, int8 or a -sym scheme")
        self.folds_zeros = has_zeros and self.obstacle is None

    def linear(self, name: str) -> str:
        """The name to store a quantized layer under."""
        return self._linears[name]

    def expert(self, name: str, number: int) -> list[str]:
        """The names to store an expert's gate, up and down under."""
        prefix, projections = self._experts[name]
        return [self._stored(f"{prefix}.{number}.{each}") for each in projections]

    def stock_names(self) -> dict[str, list[str]]:
        """What transformers calls each quantized linear layer, by its name on disk."""
        return {
            stored: [name for model in self._models if (name := model.linear(stored))]
            for stored in self._linears.values()
        }

    def stock_float_linears(self) -> set[str]:
        """Its other linear layers, a vision tower's included."""
        quantized = {name for names in self.stock_names().values() for name in names}
        return {name for model in self._models for name in model.linears} - quantized

    def _add_linear(self, name: str, stock: Any, scheme: Scheme) -> None:
        names = self._stored(name), name  # some of its renaming rules know only `weight`
        found = [each for each in names if all(model.linear(each) for model in self._models)]
        self._linears[name] = (found or names)[0]
        if not found:
            self._note(f"it has no place for a quantized {names[0]}")
        self._group_size(stock.in_features, scheme)

    def _add_experts(self, name: str, stock: Any, scheme: Scheme) -> None:
        shape, stack = experts_shape(stock), self._weights.stored_name(f"{name}.down_proj")
        prefix = stack.removesuffix(".down_proj") if stack.endswith(".down_proj") else name
        as_mixtral = shape.gated and self._weights.has_matrix(f"{name}.0.{MIXTRAL[1]}")
        spellings = [MIXTRAL, USUAL] if as_mixtral else [USUAL, MIXTRAL][: 1 + shape.gated]

        def is_stacked(projections: Sequence[str]) -> bool:
            stored = [self._stored(f"{prefix}.0.{each}") for each in projections[not shape.gated :]]
            return all(model.stacks(each) for model in self._models for each in stored)

        found = list(filter(is_stacked, spellings))
        self._experts[name] = prefix, (found or spellings)[0]
        if not found:
            self._note("it reads this family's experts only as unquantized stacks")
        self._expert_groups |= {self._group_size(n, scheme) for n in (shape.hidden, shape.width)}

    def _check_kept_tensors(self, may_be_quantized: bool) -> None:
        experts = tuple(self.expert(name, 0)[-1].rpartition("0.")[0] for name in self._experts)
        for stored in self._weights.unread_names():
            is_kept = stored.endswith(".weight") and not stored.startswith(experts)
            if is_kept and any(model.converts(stored) for model in self._models):
                self._note(f"it cannot rearrange {stored} in a quantized model")
            if may_be_quantized and stored.rpartition(".")[2] in QUANTIZED_PARTS:
                self._note(f"{stored} stays in the source's format, which the config cannot name")

    def _group_size(self, columns: int, scheme: Scheme) -> int | None:
        size = stated_group_size(scheme, columns)
        if size and columns % size:
            self._note(f"it refuses the short last group of a matrix with {columns} inputs")
        return size

    def _stored(self, module: str) -> str:
        return self._weights.stored_name(f"{module}.weight").removesuffix(".weight")

    def _note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
