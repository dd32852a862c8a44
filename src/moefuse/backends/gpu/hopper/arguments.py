"""The kernels' argument structures. Compilation checks each against its namesake in device/."""

import struct


class Record:
    """A C structure. `pack` takes the numbers of all its fields in order, nested ones too.

    That is several times quicker than ctypes, and a call has only microseconds to spare.
    """

    def __init__(self, name: str, **fields: "str | Record") -> None:
        self.name = name
        self.codes = ""  # as `struct` spells them
        self._assertions: list[str] = []
        for field, kind in fields.items():
            codes = kind if isinstance(kind, str) else kind.codes
            offset = struct.calcsize(f"{self.codes}0{codes[0]}")
            self._assertions.append(f"__INTADDR__(&(({name}*)0)->{field}) == {offset}")
            self._assertions += [] if isinstance(kind, str) else kind._assertions
            self.codes += codes
        self.codes += "0P"  # each starts with a pointer, and is padded to its alignment
        self._assertions.append(f"sizeof({name}) == {struct.calcsize(self.codes)}")
        self.pack = struct.Struct(self.codes).pack

    def assertions(self) -> str:
        """CUDA source that compiles only if the device's structure is laid out like this one."""
        return "\n".join(f"static_assert({condition});" for condition in self._assertions)


def _each(code: str | Record, names: str) -> dict[str, str | Record]:
    return dict.fromkeys(names.split(), code)


_CHOICES = Record(
    "Choices",
    **_each("P", "source weights expert_map"),
    scale="f",
    **_each("i", "mapped experts tokens"),
)
_MATRIX = Record(
    "Matrix",
    **_each("P", "data bias shared"),
    **_each("q", "first_shared expert_bytes"),
    **_each("i", "rows k_tiles"),
)
_SCHEDULE = Record(
    "Schedule", **_each("P", "counters spans sorted_tokens"), max_tile_n="i", cluster_size="i"
)
_PROBLEM = Record("Problem", matrix=_MATRIX, **_each("i", "m_tiles split_k item_m_tiles row_items"))

ROUTE = Record("RouteArguments", **_each("P", "logits bias weights ids"), scale="f", tokens="i")
DISPATCH = Record(
    "DispatchArguments", choices=_CHOICES, schedule=_SCHEDULE, positions="P", weights="P"
)
COMBINE = Record(
    "CombineArguments",
    **_each("P", "y positions weights out"),
    **_each("i", "vectors tokens discards"),
)
REORDER = Record(
    "ReorderArguments", choices=_CHOICES, **_each("P", "orders x rows"), columns="i", places="i"
)
QUANTIZE = Record(
    "QuantizeArguments", **_each("P", "x codes scales"), **_each("i", "rows vectors k_tiles")
)
SMALL_BATCH = Record(
    "SmallBatchArguments",
    choices=_CHOICES,
    input="P",
    output="P",
    matrix=_MATRIX,
    **_each("i", "columns pitch stages"),
)
GROUPED = Record(
    "GroupedArguments",
    schedule=_SCHEDULE,
    **_each("P", "x x_scales hidden y"),
    first=_PROBLEM,
    second=_PROBLEM,
    **_each("i", "tokens columns hidden_rows pitch stages input_bytes"),
    **_each("i", "warm_m_tiles warm_bytes spares_cache head_start halved_items"),
)
_HEAD_TENSOR = Record("HeadTensor", data="P", token_bytes="q", head_bytes="q")
ATTENTION = Record(
    "AttentionArguments",
    **_each("P", "positions firsts pages cached_keys cached_values"),
    **_each(_HEAD_TENSOR, "queries keys values gates"),
    **_each("P", "angles query_gain key_gain value_gain sinks partials masses out"),
    **_each("i", "capacity window splits"),
    **_each("f", "scale epsilon"),
)
DELTA_NET = Record(
    "DeltaArguments",
    **_each("P", "states slots_before slots_after"),
    **_each(_HEAD_TENSOR, "queries keys values gates strengths steps"),
    **_each("P", "filters log_rates step_bias gain out"),
    epsilon="f",
)
