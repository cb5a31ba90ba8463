"""The steps that produce the results page, and the sources of their data sets."""

from benchmarks.reproduce.steps import Step

DATA_SOURCES = {
    "WikiTableQuestions": "https://github.com/ppasupat/WikiTableQuestions",
    "squad": "https://github.com/rajpurkar/SQuAD-explorer",
    "addsent": "https://github.com/robinjia/adversarial-squad",
    "daquar": "https://www.mpi-inf.mpg.de/departments/computer-vision-and-machine-learning/"
    "research/vision-and-language/visual-turing-challenge/",
    "vqa-v2": "https://visualqa.org/download.html",
}
_WTQ = "$DATA/WikiTableQuestions/data/random-split-1-dev.tsv"
_SQUAD = "$DATA/squad/dev-v1.1.json"
_ADDSENT = "$DATA/addsent/sample1k-HCVerifyAll.json"
_DAQUAR = "$DATA/daquar/qa.894.raw.{}.txt"
_VQA = "$DATA/vqa-v2/v2_OpenEnded_mscoco_train2014_questions.json"
_GENERATE_VALIDATION_SCENES = "askwhy scenes --out $OUT/scenes --count 6000 --split val"
_SCENES = "$OUT/scenes/questions/CLEVR_{}_questions.json"


def _format_audit(data: str, model: str, options: str = "") -> str:
    return f"askwhy audit {data} --model {model} --out $OUT/audit {options}".strip()


def _format_evaluate(data: str, model: str) -> str:
    return f"askwhy evaluate {data} --model {model} --json > $OUT/evaluation.json"


def _format_explain(question: str, context_option: str, model: str) -> str:
    options = f"{context_option} --model {model} --json"
    return f'askwhy explain "{question}" {options} > $OUT/explanation.json'


def _create_bundled_step(network: str, name: str, *commands: str) -> Step:
    return Step(f"{network}-{name}", commands, network)


NEURAL_PROGRAMMER, QANET, DMN = "neural-programmer", "qanet", "dmn"
_BLIP = "Salesforce/blip-vqa-base"
STEPS = [
    _create_bundled_step(NEURAL_PROGRAMMER, "score", _format_evaluate(_WTQ, NEURAL_PROGRAMMER)),
    _create_bundled_step(
        NEURAL_PROGRAMMER,
        "example",
        _format_explain(
            "Which nation won the most gold?", "--table examples/medals.csv", NEURAL_PROGRAMMER
        ),
    ),
    _create_bundled_step(
        NEURAL_PROGRAMMER,
        "audit",
        _format_audit(_WTQ, NEURAL_PROGRAMMER),
        f"python -m benchmarks.attacks.audit_tables differences {_WTQ} $OUT/audit --out $OUT",
    ),
    _create_bundled_step(QANET, "score", _format_evaluate(_SQUAD, QANET)),
    _create_bundled_step(
        QANET,
        "audit",
        _format_audit(
            _ADDSENT,
            QANET,
            "--limit 400 --search 50 "
            "--attack addsent --attack addsent-guided --attack addsent-published",
        ),
    ),
    Step(
        "show-ask-attend",
        [
            "python -m benchmarks.reference_models.show_ask_attend "
            f"{_DAQUAR.format('train')} {_DAQUAR.format('test')} --out $OUT",
            _format_audit(
                _DAQUAR.format("test"),
                "$OUT/image-0",
                "--limit 1500 --attack prefix --attack subject",
            ),
        ],
    ),
    _create_bundled_step(
        DMN,
        "scenes",
        "askwhy scenes --out $OUT/scenes --count 480000 --per-scene 24 --zero-hop-weight 4",
        _GENERATE_VALIDATION_SCENES,
        f"python -m benchmarks.reference_models.dmn accuracy {_SCENES.format('val')} --model {DMN} "
        f"--train {_SCENES.format('train')} --set steps=4000 --out $OUT",
    ),
    Step(
        "dmn-vqa",
        [
            f"python -m benchmarks.reference_models.dmn accuracy {_VQA} --folds 3 --out $OUT "
            "--only full --only no-attention --only fixed-parser --only question-only "
            "--set backbone=microsoft/resnet-18 --set image_width=224 --set image_height=224 "
            "--set steps=150 --set batch=64 --set curriculum_steps=0 --set dropout=0.3 "
            "--set answers=200"
        ],
    ),
    _create_bundled_step(
        DMN,
        "example",
        _format_explain(
            "What color is the sphere left of the purple cube?", "--image examples/scene.png", DMN
        ),
    ),
    _create_bundled_step(
        DMN,
        "audit",
        _GENERATE_VALIDATION_SCENES,
        _format_audit(_SCENES.format("val"), DMN, "--limit 400"),
    ),
    Step(
        "distilbert",
        [
            _format_audit(
                _ADDSENT,
                "distilbert/distilbert-base-cased-distilled-squad",
                "--limit 125 --search 25",
            )
        ],
    ),
    Step(
        "roberta",
        [_format_audit(_ADDSENT, "deepset/roberta-base-squad2", "--limit 125 --search 25")],
    ),
    Step("blip", [_format_audit(_VQA, _BLIP, "--limit 125 --search 25")]),
    Step(
        "blip-example",
        [
            _format_explain(
                "What color is the roof of the house?", "--image examples/house.png", _BLIP
            )
        ],
    ),
]
