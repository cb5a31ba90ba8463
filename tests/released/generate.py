"""Writes `fixtures.tar.xz` and `snapshots/`. It runs only on commit 07d3272 (see README.md)."""

import csv
import io
import json
import os
import shutil
import string
import sys
import tarfile
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from askwhy_server.networks import part_of

from askwhy_server.cli.main import COMMANDS, main
from askwhy_server.training.settings import as_data
from tests.released import inspection
from tests.released.comparison import FIXTURE_ARCHIVE, SNAPSHOTS, list_key_paths, read_json
from tests.released.inspection import run_json_command

BRIDGES = [
    ("Mara Voss", "Kell", "1911"),
    ("Ivo Brandt", "Orn", "1954"),
    ("Edda Holm", "Tarn", "1874"),
    ("Nils Lind", "Vale", "1932"),
]
SCENES = "scenes/questions/CLEVR_train_questions.json"
SCENES_COMMAND = ["scenes", "--count", "8", "--per-scene", "4", "--seed", "3"]
PASSAGE = ["Who built the Kell bridge?", "--passage", "Mara Voss built the Kell bridge in 1911."]
TABLE = ["Who built the Kell bridge?", "--table", "data/bridges.csv"]
IMAGE = ["What color is the cube?", "--image", "scenes/images/train/CLEVR_train_000000.png"]

# For each network: its data, a question, its sizes, and the settings of its checkpoint (trained to
# the end) and of its interrupted run. The DMN's learned stem is too large to store twice.
NETWORKS = {
    "qanet": (
        "data/passages.json",
        PASSAGE,
        "width=10 character_width=2 character_filters=2 embedding_convolutions=1 convolutions=1 "
        "learned_words=8 vectors=data/vectors.txt short_epochs=0 rate=0.03",
        "epochs=60",
        "epochs=6",
    ),
    "neural-programmer": (
        "data/tables.csv",
        TABLE,
        "width=8 min_count=1 rate=0.05",
        "steps=150",
        "steps=6",
    ),
    "show-ask-attend": (
        SCENES,
        IMAGE,
        "backbone=resnet stages=2 pixels=32 embedding=4 lstm=6 attention=4 classifier=8 rate=0.03",
        "epochs=60",
        "epochs=6",
    ),
    "dmn": (
        SCENES,
        IMAGE,
        "word_width=4 lstm_width=4 module_width=4 max_modules=16 curriculum_steps=0 rate=0.02",
        "steps=60",
        "steps=6 backbone=resnet stages=2 image_width=48 image_height=32",
    ),
}
AUDITS = {
    "passages": "data/variants.json --model checkpoints/qanet --search 2",
    "tables": "data/tables.csv --model checkpoints/neural-programmer --limit 7 --search 2 "
    "--attack prefix --attack row-order",
    "images": f"{SCENES} --model checkpoints/dmn --limit 5 --search 1 --attack stop-words",
}
JSON_COMMANDS = {
    "explain --verify": ["explain", *PASSAGE, "--model", "checkpoints/qanet", "--verify"],
    "attack": ["attack", *PASSAGE, "--model", "checkpoints/qanet"],
    "doctor": ["doctor", "--model", "checkpoints/qanet"],
    "evaluate": ["evaluate", "data/passages.json", "--model", "checkpoints/qanet"],
    "scenes": [*SCENES_COMMAND, "--out", "scratch/scenes"],
    "audit --shard": ["audit", *AUDITS["tables"].split(), "--out=scratch/shard", "--shard=0/2"],
    "error": ["evaluate", "missing.csv"],
}
CLIENT_METHODS = "explain explain_many predict predict_many attack watch describe close"
ERRORS = (
    "AskwhyError InvalidInput UnknownModel Unavailable Overloaded TimedOut Unauthenticated "
    "ModelChanged"
)
PYTHON_NAMES = [
    "askwhy_server:local",
    "askwhy_server.datasets:read_dataset",
    "askwhy_server.datasets:summarise",
    *(f"askwhy:{name}" for name in ["Client", "AsyncClient", "Credentials", *ERRORS.split()]),
    *(f"askwhy:Client.{name}" for name in CLIENT_METHODS.split()),
    *(f"askwhy:AsyncClient.{name}" for name in CLIENT_METHODS.split()),
]


def run_cli(*arguments):
    """Run `askwhy ARGUMENTS` in this process, like the `cli` fixture."""
    with (
        mock.patch.object(sys, "argv", ["askwhy", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            main()
        except SystemExit as error:
            return SimpleNamespace(status=error.code or 0, out=out.getvalue(), err=err.getvalue())


def write_snapshot(name, snapshot):
    """Write one line for each second-level key, which keeps the file small and searchable."""
    sections = []
    for key, section in snapshot.items():
        lines = [f"  {json.dumps(field)}: {json.dumps(value)}" for field, value in section.items()]
        sections.append(f" {json.dumps(key)}: {{\n" + ",\n".join(lines) + "\n }")
    (SNAPSHOTS / f"{name}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_squad(path, paragraphs):
    Path(path).write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}) + "\n")


def write_data():
    Path("data").mkdir()
    paragraphs, variants, rows = [], [], [("question", "table", "answers")]
    for builder, bridge, year in BRIDGES:
        passage = f"{builder} built the {bridge} bridge in {year}."
        answers = {f"Who built the {bridge} bridge?": builder, f"When was {bridge} built?": year}
        entries = [
            {"id": f"{bridge}{index}", "question": question, "answers": [{"text": answer}]}
            for index, (question, answer) in enumerate(answers.items())
        ]
        paragraphs.append({"context": passage, "qas": entries})
        variant = entries[0] | {"id": f"{bridge}0-high-conf-turk0"}
        variants.append({"context": f"{passage} Jo Dahl built the mill.", "qas": [variant]})
        rows += [(question, "bridges.csv", answer) for question, answer in answers.items()]
    write_squad("data/passages.json", paragraphs)
    write_squad("data/variants.json", paragraphs[:3] + variants[:3])
    write_csv("data/bridges.csv", [("Builder", "Bridge", "Year"), *BRIDGES])
    write_csv("data/tables.csv", rows)
    torch.manual_seed(0)
    words = "who when was built the bridge in kell orn tarn vale . ?"
    lines = [f"{word} " + " ".join(f"{x:.2f}" for x in torch.randn(4)) for word in words.split()]
    Path("data/vectors.txt").write_text("\n".join(lines) + "\n")
    run_json_command(run_cli, *SCENES_COMMAND, "--out", "scenes")
    config = transformers.ResNetConfig(
        embedding_size=2, hidden_sizes=[4, 4], depths=[1, 1], layer_type="basic"
    )
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")


def write_pretrained_models():
    """Write an extractive model and a BLIP model with random weights."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "?", "."]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})
    body = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    body |= {"intermediate_size": 8, "initializer_range": 0.5}
    text = body | {"vocab_size": len(pieces)}
    special_tokens = {"bos_token_id": 4, "sep_token_id": 3, "eos_token_id": 3}
    blip_config = transformers.BlipConfig(
        text_config=text | special_tokens | {"encoder_hidden_size": 8},
        vision_config=body | {"image_size": 16, "patch_size": 8},
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    models = {
        "extractive": [transformers.BertForQuestionAnswering(transformers.BertConfig(**text))],
        "blip": [
            transformers.BlipForQuestionAnswering(blip_config),
            transformers.BlipImageProcessorPil(size={"height": 16, "width": 16}),
        ],
    }
    for name, parts in models.items():
        for part in (*parts, tokenizer):
            part.save_pretrained(f"pretrained/{name}")


def build_train_command(network, data, settings):
    arguments = ["train", network, data, "--dev", data, "--device", "cpu", "--precision", "float32"]
    return arguments + [f"--set={setting}" for setting in settings.split()]


def write_training_runs():
    snapshot = {}
    for network, (data, _, sizes, checkpoint_settings, run_settings) in NETWORKS.items():
        checkpoint_command = build_train_command(network, data, f"{sizes} {checkpoint_settings}")
        run_json_command(run_cli, *checkpoint_command, "--out", f"checkpoints/{network}")
        resume_command = build_train_command(network, data, f"{sizes} {run_settings}")
        with inspection.interrupt_training(2):
            assert run_cli(*resume_command, "--out", f"runs/{network}").status == 130
        resumed = shutil.copytree(f"runs/{network}", Path("scratch", network))
        output = run_json_command(run_cli, *resume_command, "--out", resumed)
        shutil.copy(resumed / "weights.safetensors", f"runs/{network}-resumed.safetensors")
        presets = part_of(network, "training").PRESETS
        snapshot[network] = {
            "checkpoint_command": checkpoint_command,
            "new_run": inspection.describe_new_run(
                run_cli, checkpoint_command, Path("scratch", f"new-{network}")
            ),
            "resume_command": resume_command,
            "output_keys": list_key_paths(output),
            "record_keys": list_key_paths(read_json(resumed / "training.json")),
            "presets": {name: as_data(settings) for name, settings in presets.items()},
        }
    write_snapshot("training", snapshot)


def write_exports_and_explanations():
    questions = {f"checkpoints/{network}": values[1] for network, values in NETWORKS.items()}
    questions |= {"pretrained/extractive": PASSAGE, "pretrained/blip": IMAGE}
    commands, exports = {}, {}
    for model, question in questions.items():
        command = ["explain", *question, "--steps", "4", "--max-answer-tokens", "3"]
        commands[model] = [*command, "--model", model]
        if (family := Path(model).name) != "dmn":
            directory = f"exports/{family}"
            output = run_json_command(run_cli, "export", "--model", model, "--out", directory)
            commands[directory] = [*command, "--model", directory, "--backend", "onnx"]
            exports[family] = {
                "model": model,
                "files": inspection.describe_export(Path(directory)),
                "output_keys": list_key_paths(output),
            }
    write_snapshot("exports", exports)
    explanations = {
        model: {"command": command, "output": run_json_command(run_cli, *command)}
        for model, command in commands.items()
    }
    write_snapshot("explanations", explanations)


def write_audits():
    snapshot = {}
    for name, options in AUDITS.items():
        command = ["audit", *options.split(), "--concurrency", "1"]
        run_json_command(run_cli, *command, "--out", f"audits/{name}")
        gate_options = ["--out", f"scratch/{name}", "--against", f"audits/{name}"]
        comparison = run_json_command(run_cli, *command, *gate_options)["comparison"]
        snapshot[name] = {"command": command, "comparison": comparison}
    write_snapshot("audits", snapshot)


def write_interface():
    options = {name: inspection.describe_options(run_cli, name) for name in ["", *COMMANDS]}
    write_snapshot("options", options)
    write_snapshot("python", {name: inspection.describe_python_name(name) for name in PYTHON_NAMES})
    write_snapshot("protos", inspection.describe_protos())
    write_snapshot("server", inspection.describe_server())
    outputs = {}
    for name, command in JSON_COMMANDS.items():
        result = run_cli(*command, "--json")
        keys = list_key_paths(json.loads(result.out))
        outputs[name] = {"command": command, "status": result.status, "output_keys": keys}
    write_snapshot("commands", outputs)


def write_archive():
    """Archive the working directory without lock files, scratch output, owners or timestamps."""

    def filter_member(member):
        if Path(member.name).name.startswith((".", "scratch")):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(FIXTURE_ARCHIVE, "w:xz") as archive:
        archive.add(".", filter=filter_member)


def generate_fixtures():
    SNAPSHOTS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ |= {"ASKWHY_DEVICE": "cpu", "ASKWHY_CACHE": f"{directory}/scratch"}
        write_data()
        write_pretrained_models()
        write_training_runs()
        write_audits()
        write_exports_and_explanations()
        write_interface()
        write_archive()


if __name__ == "__main__":
    generate_fixtures()
