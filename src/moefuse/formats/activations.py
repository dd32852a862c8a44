"""What a GEMM multiplies its weights by: the activations as they are, or rounded to 8 bits."""

from dataclasses import dataclass

from moefuse.spec import check_choice


@dataclass(frozen=True)
class ActivationFormat:
    """Both what a caller asks for and, in a packed weight's layout, what its backend will do."""

    element: str = "float"  # the input's own type, or "int8"
    optional: bool = False  # then a backend may keep floats, for some weights or token counts

    @property
    def is_quantized(self) -> bool:
        return self.element != "float"


FLOAT_ACTIVATIONS = ActivationFormat()


def parse_activations(activation_dtype: str | None) -> ActivationFormat | None:
    """None leaves the choice to the backend."""
    check_choice("activation_dtype", activation_dtype, (None, "int8", "float"))
    return None if activation_dtype is None else ActivationFormat(activation_dtype)
