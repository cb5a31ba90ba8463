"""Synthetic data in SQuAD's format, whose answers can only be found by word matching."""

import json
import random

VERBS = ("built", "painted", "sold")
TINY_OVERRIDES = [
    *("width=32", "character_width=8", "character_filters=8", "embedding_convolutions=1"),
    *("convolutions=1", "batch=32", "short_epochs=0", "epochs=3", "rate=0.02"),
]


def generate_name(rng):
    return "".join(rng.choice("bdgklmnprstv") + rng.choice("aeiou") for _ in range(3)).title()


def generate_paragraph(rng):
    context, questions = "", []
    for _ in range(rng.randint(3, 4)):
        person, verb, building, year = (
            generate_name(rng),
            rng.choice(VERBS),
            generate_name(rng),
            rng.randint(1800, 1999),
        )
        sentence = f"{person} {verb} {building} in {year}. "
        for question, answer in (
            (f"Who {verb} {building}?", person),
            (f"When was {building} {verb}?", str(year)),
        ):
            answers = [{"text": answer, "answer_start": len(context) + sentence.index(answer)}]
            questions.append(
                {
                    "id": generate_name(rng) + generate_name(rng),
                    "question": question,
                    "answers": answers,
                }
            )
        context += sentence
    return {"context": context.strip(), "qas": questions}


def generate_paragraphs(count, seed=0):
    rng = random.Random(seed)
    return [generate_paragraph(rng) for _ in range(count)]


def write_squad(path, paragraphs):
    path.write_text(json.dumps({"data": [{"title": "Places", "paragraphs": paragraphs}]}))
    return path
