"""The formats that a quantization config leads one to expect, where no tensor is there to tell."""

import fnmatch
from typing import Any

from moefuse.checkpoints.quantization import Quantization, matches
from moefuse.formats import Format

_SKIP_LISTS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")
_NVFP4 = Format("fp4", 16, "float8_e4m3fn", has_global_scale=True)
_MXFP4 = Format("fp4", 32, "float8_e8m0fnu")


class StatedFormats:
    def __init__(self, fields: dict[str, Any], quantization: Quantization) -> None:
        inner = fields.get("quantization")
        fields = inner if isinstance(inner, dict) else fields
        lists = (fields.get(key) for key in _SKIP_LISTS)
        self._skipped = [str(each) for names in lists if isinstance(names, list) for each in names]
        self._quantization = quantization
        self._kind = f"{quantization.layout} {fields.get('format')} {fields.get('quant_algo')}"

    def of(self, module: str, is_expert: bool) -> Format | None:
        """For a layer within the decoder layers. None: floats."""
        quantization, kind = self._quantization, self._kind.lower()
        if self._is_skipped(module) or (quantization.layout == "mxfp4" and not is_expert):
            return None
        if "fp4" in kind:
            return _MXFP4 if "mxfp4" in kind else _NVFP4
        if not quantization.rules:
            return Format("fp8", min(quantization.blocks, default=(None, None))[1], "float32")
        rules = [rule for rule in quantization.rules if rule.names(module)]
        rules += [rule for rule in quantization.rules if not (rule.targets or rule.modules)]
        if not rules:
            return None
        bits, size = rules[0].bits or 4, max(0, rules[0].group_size or 128) or None
        return Format("int4" if bits <= 5 else "int8", size, "float16", not rules[0].symmetric)

    def _is_skipped(self, module: str) -> bool:
        return any(
            matches(each[3:], module)
            if each.startswith("re:")
            else fnmatch.fnmatchcase(f".{module}.", f"*.{each}.*")
            for each in self._skipped
        )
