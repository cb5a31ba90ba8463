"""Audits an extractive model, fine-tunes it on the audit's training file, and gates the result.

python examples/fine_tune.py train-v1.1.json --out tuning/ --attack addsent

The exit status is 0 if the gate passes and 1 if not. docs/fine-tuning.md explains each step.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import transformers as hf

from askwhy_server import run_audit

MAX_TOKENS, STRIDE = 384, 128


def tokenize_row(tokenizer: Any, row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the windows of `row`. One without the whole answer is labeled with its first token."""
    windows = tokenizer(
        row["question"],
        row["context"],
        truncation="only_second",
        max_length=MAX_TOKENS,
        stride=STRIDE,
        return_overflowing_tokens=True,
    )
    for index in range(len(windows["input_ids"])):
        first = last = None
        for text, start in zip(row["answers"]["text"], row["answers"]["answer_start"], strict=True):
            first = windows.char_to_token(index, start, sequence_index=1)
            last = windows.char_to_token(index, start + len(text) - 1, sequence_index=1)
        if first is None or last is None:
            first = last = 0
        inputs = {
            name: windows[name][index] for name in tokenizer.model_input_names if name in windows
        }
        yield inputs | {"start_positions": first, "end_positions": last}


def fine_tune(
    model: str, training_directory: Path, output_directory: Path, **settings: Any
) -> None:
    """Train `model` on an audit's `training_directory`. `settings` are `TrainingArguments`."""
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    rows = json.loads((training_directory / "extractive.json").read_bytes())["data"]
    trainer = hf.Trainer(
        hf.AutoModelForQuestionAnswering.from_pretrained(model),
        hf.TrainingArguments(output_directory, save_strategy="no", report_to="none", **settings),
        train_dataset=[window for row in rows for window in tokenize_row(tokenizer, row)],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    # With this file beside the weights, the gate refuses the questions that they were trained on.
    shutil.copy(training_directory / "askwhy-training-questions.json", output_directory)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, dir_okay=False))
@click.option("--out", type=Path, required=True, help="Gets before/, model/ and after/.")
@click.option("--model", default="distilbert/distilbert-base-cased-distilled-squad")
@click.option("--attack", "attacks", multiple=True, help="Default: as for `askwhy audit`.")
@click.option("--limit", default=500, help="The number of audited questions.")
@click.option("--training-questions", default=5_000)
@click.option("--epochs", default=1.0)
@click.option("--learning-rate", default=3e-5)
@click.option("--max-drop", default=5.0, help="The loss in points that the gate must rule out.")
def main(
    data: str,
    out: Path,
    model: str,
    attacks: tuple[str, ...],
    limit: int,
    training_questions: int,
    epochs: float,
    learning_rate: float,
    max_drop: float,
) -> None:
    before, tuned, after = out / "before", out / "model", out / "after"
    options: dict[str, Any] = {"limit": limit, "attacks": attacks, "overstability": False}
    run_audit(data, before, model=model, training_questions=training_questions, **options)
    if not (tuned / "askwhy-training-questions.json").exists():  # Written last, so a rerun resumes.
        fine_tune(
            model,
            before / "training",
            tuned,
            num_train_epochs=epochs,
            learning_rate=learning_rate,
            warmup_steps=0.1,
            per_device_train_batch_size=16,
        )
    result = run_audit(data, after, model=str(tuned), against=before, max_drop=max_drop, **options)
    assert result.summary and result.summary.comparison
    for name, measure in result.summary.comparison.measures.items():
        print(f"{name}: {measure.before:.1f} -> {measure.after:.1f}")
    print(f"The gate {'passed' if result.gate_passed else 'did not pass'}: {result.report_path}")
    sys.exit(0 if result.gate_passed else 1)


if __name__ == "__main__":
    main()
