"""Describes askwhy's public interface as JSON data, for both `generate.py` and the tests."""

import inspect
import json
import pkgutil
import signal
import socket
import subprocess
import sys
import typing
import urllib.request
from contextlib import contextmanager
from unittest import mock

import click
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.json_format import MessageToDict
from prometheus_client.parser import text_string_to_metric_families
from safetensors import safe_open

import askwhy
from askwhy.v1 import attack_pb2, attribution_pb2, model_pb2, types_pb2
from tests.released.comparison import read_json


def run_json_command(cli, *arguments):
    result = cli(*arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def describe_options(cli, command):
    """Describe each option of `command` by its flag, and each argument by its index."""
    with mock.patch.object(click.Context, "get_help", autospec=True, return_value="") as get_help:
        assert cli(*command.split(), "--help").status == 0
    context = get_help.call_args.args[0]
    descriptions, argument_count = {}, 0
    for parameter in context.command.get_params(context):
        details = parameter.to_info_dict()
        description = {key: details[key] for key in ("required", "multiple", "nargs")}
        description["is_flag"] = details.get("is_flag", False)
        description["default"] = details["default"]
        if details["envvar"]:
            description["envvar"] = details["envvar"]
        if choices := details["type"].get("choices"):
            description["choices"] = dict.fromkeys(choices, True)
        if isinstance(parameter, click.Argument):
            descriptions[f"argument {argument_count}"] = description
            argument_count += 1
        else:
            descriptions |= dict.fromkeys(parameter.opts, description)
            # The second name of "--a/--no-a" is a flag that is off unless it is given.
            descriptions |= dict.fromkeys(
                parameter.secondary_opts, description | {"default": False}
            )
    return descriptions


def describe_python_name(name):
    """Describe the base classes of an error, or the parameters of any other callable."""
    target = pkgutil.resolve_name(name)
    if isinstance(target, type) and issubclass(target, Exception):
        return {"is_askwhy_error": issubclass(target, askwhy.AskwhyError)}
    parameters = {}
    for index, parameter in enumerate(inspect.signature(target).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            (typed_dict,) = typing.get_args(parameter.annotation)
            parameters |= {keyword: {} for keyword in typed_dict.__annotations__}
            continue
        description = parameters[parameter.name] = {}
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            description["index"] = index
        if parameter.default is not parameter.empty:
            description["default"] = parameter.default
    is_async = inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target)
    return {"parameters": parameters, "is_async": is_async}


def index_by_name(value):
    """Convert each list of named descriptors in `value` to a dictionary keyed by name."""
    if isinstance(value, list):
        return {item.pop("name"): index_by_name(item) for item in value}
    if isinstance(value, dict):
        return {key: index_by_name(item) for key, item in value.items()}
    return value


def describe_protos():
    """Describe the messages, enums and services of each generated module."""
    descriptions = {}
    for module in (attack_pb2, attribution_pb2, model_pb2, types_pb2):
        file = MessageToDict(FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        definitions = {key: file.get(key, []) for key in ("messageType", "enumType", "service")}
        descriptions[module.__name__] = {"package": file["package"], **index_by_name(definitions)}
    return descriptions


def describe_server():
    """Start `askwhy serve` on loopback, send requests, and describe its output and `/metrics`."""
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        address, metrics_address = (f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second))
    command = [sys.executable, "-m", "askwhy_server", "serve", "--json", "--log-level", "error"]
    command += ["--model", "checkpoints/qanet", "--listen", address, "--metrics", metrics_address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            output = ""
            for line in server.stdout:  # The server prints one JSON object when it is ready.
                output += line
                if line.rstrip().endswith("}"):
                    break
            output_keys = dict.fromkeys(json.loads(output), True)
            question, passage = "Who built the bridge?", "Mara Voss built the bridge in 1911."
            with askwhy.Client(address) as client:
                client.explain(question, passage=passage)
                client.attack(question, passage=passage, attacks=["prefix"])
            with urllib.request.urlopen(f"http://{metrics_address}/metrics") as response:
                families = list(text_string_to_metric_families(response.read().decode()))
        finally:
            server.kill()
    metrics = {}
    for family in families:
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                labels = dict.fromkeys(sorted(sample.labels), True)
                metrics[sample.name] = {"type": family.type, "labels": labels}
    return {"output_keys": output_keys, "metrics": metrics}


@contextmanager
def interrupt_training(step_count):
    """Raise SIGINT, as Ctrl-C does, during optimizer step number `step_count`."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    optimizers = []

    def count_step(optimizer, *_):
        optimizers.append(optimizer)
        if optimizers.count(optimizer) == step_count:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count_step):
        yield


def describe_tensors(path):
    with safe_open(path, "pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {key: f"{part.get_dtype()} {part.get_shape()}" for key, part in slices.items()}


def describe_new_run(cli, arguments, output_directory):
    """Train for one step into `output_directory`, and describe the files of that run."""
    with interrupt_training(1):
        result = cli(*arguments, "--out", output_directory)
    assert result.status == 130, result.err
    record = read_json(output_directory / "training.json")
    return {
        "training.json": {key: record[key] for key in ("run", "step", "steps")},
        "network.json": read_json(output_directory / "network.json"),
        "weights.safetensors": describe_tensors(output_directory / "weights.safetensors"),
        "resume.safetensors": describe_tensors(output_directory / "resume.safetensors"),
    }


def describe_export(directory):
    """Describe the file names in `directory`, and each graph's inputs and output count."""
    import onnx

    files = {path.name: {} for path in sorted(directory.iterdir())}
    for path in directory.glob("*.onnx"):
        graph = onnx.load(path, load_external_data=False).graph
        files[path.name]["inputs"] = {value.name: True for value in graph.input}
        files[path.name]["output_count"] = len(graph.output)
    return files
