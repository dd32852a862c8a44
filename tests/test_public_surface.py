"""What is public must keep working in every later release, so it is recorded in public_surface.txt.

A line may be added there, or gain an optional parameter. None may leave, or change its meaning.
"""

import ast
import inspect
import json
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch

import moefuse
from moefuse import vllm_plugin
from moefuse.bench import machine
from moefuse.cli import app
from tests.support.checkpoint_files import FIXTURES

ROOT = Path(__file__).parents[1]
RECORD = Path(__file__).with_name("public_surface.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare))


def examples():
    """A value of each class, and the class of PyTorch's or Python's whose names it inherits."""
    weight = torch.ones(2, 128, 128)
    experts = moefuse.Experts.from_dense(weight, weight, weight)
    routing = moefuse.Routing(1)
    return {
        "Activation": (moefuse.Activation(), object()),
        "CheckpointError": (moefuse.CheckpointError(), Exception()),
        "Experts": (experts, torch.nn.Module()),
        "FusedMoE": (moefuse.FusedMoE(routing, experts), torch.nn.Module()),
        "Linear": (moefuse.Linear.from_dense(weight[0]), torch.nn.Linear(1, 1)),
        "QuantizedWeight": (moefuse.QuantizedWeight(weight.byte(), weight[..., :1]), object()),
        "Routing": (routing, object()),
    }


def python_lines(_):
    values = examples()
    assert dir(moefuse) == sorted(moefuse.__all__)
    for name in moefuse.__all__:
        public = getattr(moefuse, name)
        if not inspect.isclass(public):
            yield name + signature(public)
            continue
        value, plain = values[name]
        assert isinstance(value, type(plain))
        has_constructor = name not in ("CheckpointError", "Experts", "Linear")
        yield f"{name}{signature(public) if has_constructor else ''}: {type(plain).__name__}"
        own = set(dir(value)) - set(dir(plain)) | ({"forward"} & vars(public).keys())
        for member in sorted(each for each in own if not each.startswith("_")):
            held = getattr(value, member)
            yield f"{name}.{member}{signature(held) if inspect.isroutine(held) else ''}"


def command_lines(_, command=None, path="moefuse"):
    command = command or app.command()
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield " ".join([path, *(each.metavar + "..." * (each.nargs < 0) for each in arguments)])
    for option in command.params:
        if option not in arguments:
            default = "" if option.default is None or option.is_flag else f" = {option.default}"
            value = " VALUE" * (not option.is_flag) + "..." * option.multiple
            yield f"{path} {', '.join(option.opts)}{value}{default}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(_, inner, f"{path} {name}")


def json_lines(command):
    folder, few = FIXTURES / "gptq_qwen2_moe_4b", ("--device", "cpu", "--json")
    windowed = json.loads(command("inspect", FIXTURES / "mxfp4_gpt_oss", *few)[1])["cache"]
    yield from (f"inspect {path}" for path in paths_in(windowed, ".cache"))
    for name, arguments in {
        "inspect": [folder],
        "bench layer": ["--shape", "8,2,256,128", "--tokens", 1],
        "bench latency": [folder, "--input-len", 2, "--output-len", 2, "--num-iters", 1],
    }.items():
        with mock.patch.object(machine, "measure_machine", lambda _: machine.Machine("a", 1, 1)):
            report = json.loads(command(*name.split(), *arguments, *few)[1])
        yield from (f"{name} {path}" for path in sorted(set(paths_in(report))))


def paths_in(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from paths_in(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from paths_in(inner, f"{path}[]")
    else:
        yield path


def server_lines(_):
    pytest.importorskip("fastapi")
    from moefuse.server import anthropic, counting, responses, schemas
    from moefuse.server.app import make_app
    from moefuse.server.metrics import Metrics

    for path, methods in make_app(mock.MagicMock()).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for label, body, base in (
        ("both requests", schemas.Body, None),
        ("completion", schemas.CompletionBody, schemas.Body),
        ("chat", schemas.ChatBody, schemas.Body),
        ("message", schemas.Message, None),
        ("stream_options", schemas.StreamOptions, None),
        ("responses", responses.ResponsesBody, None),
        ("messages", anthropic.MessagesBody, None),
        ("tokenize", counting.TokenizeBody, None),
    ):
        fields = accepted_by(body) - (accepted_by(base) if base else set())
        yield from (f"{label}: {field}" for field in fields)
    for metric in Metrics(mock.MagicMock()).registry.collect():
        if metric.name.startswith("moefuse"):
            yield f"metric {metric.name}: {metric.type}"


def accepted_by(body):
    idle = (
        f"{name}, if it asks for nothing" for name in body.idle.keys() - body.model_fields.keys()
    )
    return {*body.model_fields, *(f"{name}, ignored" for name in body.ignored), *idle}


def setting_lines(_):
    """Found among the sources' strings, so that a new variable cannot go unnoticed."""
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and re.fullmatch("MOEFUSE_[A-Z_]+", text):
                yield f"environment {text}"
    yield f"vllm --quantization {vllm_plugin.NAME}"
    for path in Path(vllm_plugin.__file__).parent.glob("*.py"):
        for key in re.findall(r'"(moefuse_[a-z_]+)"', path.read_text()):
            yield f"vllm --additional-config {key}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for_developers = {"test", "lint", "nvrtc"}
    yield from (
        f"extra {name}" for name in project["optional-dependencies"].keys() - for_developers
    )


SECTIONS = {
    "Python": python_lines,
    "Commands": command_lines,
    "JSON": json_lines,
    "Server": server_lines,
    "Settings": setting_lines,
}


@pytest.mark.parametrize("section", SECTIONS)
def test_the_surface_is_as_recorded(cpu_kernels, command, section):
    recorded = RECORD.read_text().split(f"# {section}\n")[1].split("\n\n")[0].splitlines()
    found = set(SECTIONS[section](command))
    assert not set(recorded) - found, "these were public, and must keep working"
    assert not sorted(found - set(recorded)), f"make these private, or add them to {RECORD.name}"
