"""Random damage to a checkpoint's folder. Each mutation says in a line what it did."""

import json
import math
import re

ODD_VALUES = [
    *(
        None,
        True,
        False,
        "",
        "x",
        "2",
        "-1",
        "gptq",
        "[",
        "(a*)*b",
        "\0",
        "\ud800",
        "../x",
        "." * 300,
    ),
    *(-1, 0, 1, 2, 3, 7, 8, 32, 100, 1025, 10**5, 10**9, -(10**9), 2**63, 10**30, 10**400),
    *(
        r"(.|\w|\w\w?)+(?<!.)",
        "(a{9999}){9999}",
        "(" * 2000,
        "9" * 5000,
        "x" * 300 + ".safetensors",
    ),
    json.loads("[" * 400 + "]" * 400),
    *(0.0, 0.5, -1.5, 4.0, 1e30, math.inf, math.nan, {"__float__": "Infinity"}),
    *([], [0], [[]], [None], [1, 10**9], [128, 128], ["a", "b"], {}, {"a": 1}, {"a": {}}),
]
# Keys that the readers or transformers act on, but that few checkpoints have.
RARE_KEYS = """
    text_config thinker_config compression_config quantization quantization_config producer meta
    dynamic extra_config config_groups transform_config sparsity_config quantized_layers apply
    targets quant_algo quant_method format checkpoint_format backend version fmt weight_block_size
    strategy block_structure group_size bits sym desc_act actorder symmetric kv_cache_scheme
    num_nextn_predict_layers num_labels id2label layer_types head_dim sliding_window rope_scaling
    rope_parameters rope_theta partial_rotary_factor factor swiglu_limit torch_dtype dtype
    tie_word_embeddings pad_token_id eos_token_id num_experts num_local_experts per_layer_config
    attention_bias mlp_bias is_encoder_decoder return_dict output_router_logits to_dict num_beams
    max_new_tokens watermarking_config compile_config cache_implementation weight_map
""".split()  # noqa: SIM905
BITS = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("I64", "F64", "C64"), 64),
}
PARTS = """
    weight bias qweight qzeros scales g_idx weight_packed weight_scale weight_scale_inv scale blocks
    weight_scale_2 weight_global_scale weight_zero_point weight_shape weight_g_idx input_scale
""".split()  # noqa: SIM905
SIDE_FILES = (
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
)


def _places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key, (*path, key)
        if isinstance(item, (dict, list)) and len(path) < 8:
            yield from _places(item, (*path, key))


def _change_json(random, value):
    holder, key, path = random.choice([*_places(value)] or [(value, "a", ("a",))])
    new = json.loads(json.dumps(random.choice(ODD_VALUES)))
    match random.randrange(8):
        case 0 if holder:
            del holder[key]
            return f"without {path}"
        case 1 | 2 if isinstance(holder, dict):
            key = random.choice(RARE_KEYS)
        case 3 if holder and type(holder[key]) is int:
            new = random.choice(
                [holder[key] - 1, holder[key] + 1, holder[key] * 2, holder[key] // 2]
            )
        case 4 if holder:  # a value that is right somewhere else
            other, its_key, _ = random.choice([*_places(value)])
            new = json.loads(json.dumps(other[its_key]))
        case 5 if isinstance(holder, dict) and isinstance(new, str):  # as a module's pattern
            key, new = "dynamic", {new: {"sym": random.choice([True, False])}}
    holder[key] = new
    return f"{(*path[:-1], key)} = {new!r:.80}"


def json_field(random, folder):
    name = random.choice([*["config.json"] * 5, *SIDE_FILES])
    path = folder / name
    value = json.loads(path.read_bytes()) if path.exists() else {}
    done = _change_json(random, value)
    path.write_text(json.dumps(value))
    return f"{name}: {done}"


def _weight_file(random, folder):
    path = random.choice(sorted(folder.glob("*.safetensors")))
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return path, json.loads(data[8:end]), data[end:]


def _write(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _other_name(random, name):
    module, _, part = name.rpartition(".")
    number = random.choice(["0", "9", "00", "-1", "9" * 5000, "\u0663"])
    return random.choice(
        [
            f"{module}.{random.choice(PARTS)}",
            f"{module}_{random.choice(PARTS)}",
            re.sub(r"\d+(?=\D*$)", number, name),
            *(module, part, "", ".", f"{name}.", f"model.{name}", f"language_model.{name}"),
        ]
    )


def _other_shape(random, shape):
    count, huge = math.prod(shape), random.choice([2**31, 2**62, 2**63, 2**64 - 1])
    shapes = [[], [0], [1], [2], [count], [count, 1], [1, *shape], [*shape, 1], shape[::-1]]
    shapes += [
        [0, huge],
        [huge, 0],
        [*shape[:1], 0, huge],
        [1] * 70,
        shape[1:],
        [1, 1],
        [*shape, 2],
    ]
    for axis, size in enumerate(shape):
        sizes = 0, 1, max(size - 1, 0), size + 1, size // 2, size * 2
        shapes += [[*shape[:axis], other, *shape[axis + 1 :]] for other in sizes]
    return random.choice(shapes)


def _change_tensor(random, tensors, name):
    dtype, shape, data = tensors[name]
    match random.randrange(7):
        case 0:
            del tensors[name]
            return "removed"
        case 1:
            other = _other_name(random, name)
            tensors[other] = tensors[name] if random.randrange(2) else tensors.pop(name)
            return f"also or only as {other:.80}"
        case 2:
            dtype = random.choice(list(BITS))
        case 3 | 4:
            shape = _other_shape(random, shape)
        case 5:
            data = random.choice(
                [b"\0", b"\xff", b"\x7f", b"\x80", b"\0\x7c", random.randbytes(99)]
            )
        case 6:
            at = random.randrange(len(data) + 1)
            data = data[:at] + random.choice([b"\xff" * 4, b"\x7f" * 4, b"\1"]) + data[at + 4 :]
    size, data = math.prod(shape) * BITS[dtype] // 8, data or b"\0"
    tensors[name] = dtype, shape, (data * -(-size // len(data)))[:size]
    return f"is {dtype} {shape!r:.80} {data[:4]}"


def tensor(random, folder):
    """The file stays well-formed. The change is to one tensor, or to all that are like it."""
    path, header, data = _weight_file(random, folder)
    header.pop("__metadata__", None)
    tensors = {
        name: (each["dtype"], each["shape"], data[slice(*each["data_offsets"])])
        for name, each in header.items()
    }
    kinds = {name: re.sub(r"\.\d+\.", ".*.", name) for name in tensors}
    kind = random.choice(sorted(set(kinds.values())))
    names = [name for name in tensors if kinds[name] == kind]
    if random.randrange(2):
        names = [kind := random.choice(names)]
    state = random.getstate()
    for name in names:
        random.setstate(state)
        done = _change_tensor(random, tensors, name)
    header, start = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + len(data)]}
        start += len(data)
    _write(path, header, b"".join(data for *_, data in tensors.values()))
    return f"{kind} {done}"


def header_field(random, folder):
    path, header, data = _weight_file(random, folder)
    name = random.choice(list(header))
    part = {name: header.pop(name)}
    done = _change_json(random, part)
    _write(path, header | part, data)
    return f"{path.name}: {done}"


def raw_bytes(random, folder):
    path = random.choice(sorted(folder.iterdir()))
    data = path.read_bytes()
    at = random.randrange(min(len(data), random.choice([8, 2000, len(data)])) + 1)
    new = random.choice(
        [random.randbytes(random.randint(1, 8)), b"\xff" * 8, b"9" * 5000, b"[" * 9000]
    )
    rest = random.choice([b"", data[at:], data[at + len(new) :]])
    path.write_bytes(data[:at] + new + rest if rest else data[:at])
    return f"{path.name}: {new[:8]} at {at}, then {len(rest)} bytes"


def file_entry(random, folder):
    path = random.choice([*sorted(folder.iterdir()), *(folder / name for name in SIDE_FILES)])
    shards = "model-1-of-999999", "model-0-of-0", "model-7-of-2", "a", "\udcff"
    other = folder / f"{random.choice(shards)}.safetensors"
    how = random.choice(["removed", "a folder", "a loop", "a dead link", "renamed"])
    if how == "renamed" and path.exists():
        path.rename(other)
        return f"{path.name} is renamed {other.name!r}"
    path.unlink(missing_ok=True)
    if how == "a folder":
        path.mkdir()
    elif how in ("a loop", "a dead link"):
        path.symlink_to(path.name if how == "a loop" else "nowhere")
    return f"{path.name} is {how}"


def damage(random, folder):
    """Some changes that keep the files well-formed, then perhaps one that does not."""
    changes = random.choices([json_field, tensor], k=random.choice([0, 1, 1, 1, 1, 1, 2, 3]))
    if not changes or random.randrange(10) == 0:
        changes.append(random.choice([header_field, raw_bytes, file_entry]))
    return [change(random, folder) for change in changes]
