"""What the checkpoint holds, from the files that vLLM's own loader finds or downloads."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from vllm import envs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from moefuse.checkpoints import CheckpointError, config, layouts
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.index import read_header
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.sources.folder import ADAPTER_FILE
from moefuse.vllm_plugin import log
from moefuse.vllm_plugin.support import unsupported

# vLLM rewrites a config's quant_method to the name of its own class.
_WRITERS = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8", "modelopt_mixed": "modelopt"}
_EXPERT = re.compile(r"\.experts\.\d+\.")
_GPTQ_FILE = "quantize_config.json"


@dataclass(frozen=True)
class Source:
    model: str
    revision: str | None
    fields: dict[str, Any] | None  # the quantization config, which a user may have overridden

    def __post_init__(self) -> None:
        if self.fields is not None:  # to refuse a format before its weights are downloaded
            _parse(self.model, {key.lower(): value for key, value in self.written().items()})

    def written(self) -> dict[str, Any]:
        """`fields` as the quantizer wrote them."""
        if self.fields is None:
            return {}
        method = self.fields.get("quant_method", "")
        return self.fields | {"quant_method": _WRITERS.get(method, method)}


@dataclass
class Stored:
    quantization: Quantization | None
    # Each dense module's type of codes, under the name of its weight, which vLLM can rename.
    types: dict[str, str]


def read_stored(source: Source, load: Any) -> Stored:
    """`load` is a LoadConfig. vLLM's loader asks the same again later, and finds its cache."""
    found = DefaultModelLoader(load)._prepare_weights(
        source.model, None, source.revision, True, None
    )
    folder, files, are_safetensors = Path(found[0]), found[1], found[2]
    is_whole = envs.VLLM_USE_MODELSCOPE or Path(source.model).is_dir()
    problem = None if is_whole else _fetch_small_files(source.model, folder, load.download_dir)
    if (folder / ADAPTER_FILE).exists():
        raise ValueError(
            f"{source.model} has a PEFT adapter beside its weights, which vLLM would not apply; "
            "move it to a folder of its own, and name that in --lora-modules"
        )
    fields = config.find_fields(folder, {"quantization_config": source.written()})
    if fields is None:
        return Stored(None, {})
    if problem and not config.states_zero_form(fields) and not (folder / _GPTQ_FILE).exists():
        raise CheckpointError(
            f"{source.model}/{_GPTQ_FILE} may say how the zero points are stored, but it is not "
            f"in the cache, and could not be fetched: {problem}"
        )
    if not are_safetensors:
        raise unsupported("quantized weights that are not in safetensors files")
    types = {}
    for file in files:
        for name, entry in read_header(Path(file)).items():
            module, _, part = name.rpartition(".")
            if part in layouts.CODE_PARTS and not _EXPERT.search(name):
                types[f"{module}.weight"] = entry.dtype
    return Stored(_parse(source.model, fields), types)


def _fetch_small_files(model: str, snapshot: Path, cache: str | None) -> str | None:
    """Puts beside the weights what vLLM does not download. Gives the reason if it cannot."""
    try:
        wanted = [ADAPTER_FILE, *config.SIDE_FILES]
        snapshot_download(model, revision=snapshot.name, allow_patterns=wanted, cache_dir=cache)
    except Exception as error:  # the hub's transports share no base class
        log().warning_once("moefuse has only the cached files of %s: %s", model, one_line(error))
        return one_line(error)
    return None


def _parse(model: str, fields: dict[str, Any]) -> Quantization:
    try:
        return config.parse(fields)
    except config.UnsupportedFormat as format:
        raise unsupported(f"{format}, in which {model} is stored") from None
