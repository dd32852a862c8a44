"""The GPU kernels compile for each architecture that they serve. Needs no GPU."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from moefuse import Activation, Routing
from moefuse.backends import Layout, gpu
from moefuse.formats import ActivationFormat, Format
from tests.support.processes import slow

INT4 = Format("int4", group_size=128, scale_type="bfloat16", has_zeros=True)
DEEPSEEK_V3 = Routing(8, scoring="sigmoid", groups=8, top_groups=4, group_score="top2_sum")


@pytest.mark.parametrize(
    "architecture", [89, *(pytest.param(each, marks=slow) for each in (80, 90, 100))]
)
def test_triton_kernels_compile_for(architecture):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline_triton", str(architecture)]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    kernels = json.loads(finished.stdout)
    names = {
        f"{name}_kernel" for name in ("route", "sort", "reorder", "quantize", "gemm", "combine")
    }
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["fits"]
        assert kernel["tensor_cores"] == (kernel["name"] == "gemm_kernel")


def check_compiles(hopper, text):
    code, remarks = hopper.compiler.compile_source(text, "--ptxas-options=-v")
    assert code.startswith(b"\x7fELF")
    # The compiler only remarks on these, and either can halve the speed.
    assert "Potential Performance Loss" not in remarks
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", remarks))) <= 32


@pytest.mark.parametrize(
    ("format", "dtype", "bias", "given"),
    [
        (INT4, torch.bfloat16, None, False),
        (Format("int8", group_size=32, scale_type="float32"), torch.float16, torch.float32, True),
        (Format("bfloat16"), torch.bfloat16, None, True),
        (Format("fp4", 16, "float8_e4m3fn", has_global_scale=True), torch.bfloat16, None, False),
    ],
    ids=["int4", "int8", "bfloat16", "nvfp4"],
)
def test_hopper_kernels_compile_without_a_slow_path(hopper, format, dtype, bias, given):
    sources = hopper.sources
    gate_up, down = (
        sources.Gemm(Layout("hopper", format, parts, 256, 256), dtype, bias) for parts in (2, 1)
    )
    rule = sources.Rule(DEEPSEEK_V3, 256, dtype, True, *((1, 8) if format == INT4 else ()))
    choices = sources.Given(6, torch.int64) if given else rule
    activation = Activation("gpt_oss", 7, 1.702) if bias else Activation()
    layer = sources.Layer(
        gate_up,
        down,
        activation,
        choices,
        torch.int32 if given else None,
        reordered=bias is not None,
    )
    texts = {*sources.layer_kernels(layer).values(), *sources.dense_kernels(down).values()}
    for text in texts:
        check_compiles(hopper, text)


@pytest.mark.parametrize(
    ("format", "element"),
    [
        (Format("fp8", 128, "float32"), "fp8"),
        (INT4, "int8"),
        pytest.param(Format("int8", None, "float32"), "int8", marks=slow),
        pytest.param(Format("fp4", 32, "float8_e8m0fnu"), "fp8", marks=slow),
    ],
    ids=str,
)
def test_8_bit_kernels_compile_without_a_slow_path(hopper, format, element):
    options = {"activations": ActivationFormat(element), "block_scales": True}
    gate_up, down = (
        hopper.sources.Gemm(
            Layout("hopper", format, parts, 256, 256, **options), torch.bfloat16, None
        )
        for parts in (2, 1)
    )
    layer = hopper.sources.Layer(gate_up, down, Activation(), hopper.sources.Given(2), None)
    kernels = hopper.sources.layer_kernels(layer)
    for name in "grouped", "quantize", "down":
        check_compiles(hopper, kernels[name])


@slow
def test_paired_consumers_compile_without_a_slow_path(hopper):
    gate_up, down = (
        hopper.sources.Gemm(Layout("hopper", INT4, parts, 4096, 4096), torch.bfloat16, None)
        for parts in (2, 1)
    )
    layer = hopper.sources.Layer(gate_up, down, Activation(), hopper.sources.Given(2), None)
    check_compiles(hopper, hopper.sources.layer_kernels(layer)["paired"])


def test_the_cache_of_machine_code_survives_damage(hopper, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE", str(tmp_path / "cache"))
    source = hopper.sources.route(hopper.sources.Rule(Routing(2), 8, torch.float32, False))
    code = hopper.compiler.machine_code(source)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert hopper.compiler.machine_code(source) == code
    monkeypatch.setenv("MOEFUSE_CACHE", str(file))  # not a folder
    assert hopper.compiler.machine_code(source) == code
    monkeypatch.setenv("MOEFUSE_CACHE", str(file.parent))
    monkeypatch.delattr(hopper.compiler, "compile_source")
    assert hopper.compiler.machine_code(source) == code


@pytest.mark.parametrize(
    ("capability", "name"), [((8, 6), "triton"), ((10, 0), "triton"), ((9, 0), "hopper")]
)
def test_only_hopper_gets_its_backend(monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(gpu, "_nvrtc_problem", lambda: None)
    assert gpu.fastest(torch.device("cuda")) == name


def test_hopper_without_nvrtc_says_so_and_falls_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "moefuse.backends.gpu.hopper", None)
    with pytest.warns(UserWarning, match="pip install 'cuda-bindings"):
        assert gpu.fastest(torch.device("cuda")) == "triton"


def test_amd_and_old_cards_are_refused_with_a_way_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(ValueError, match=r"has 7\.5; use device='cpu'"):
        gpu.fastest(torch.device("cuda"))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="on AMD, use device='cpu'"):
        gpu.fastest(torch.device("cuda"))
