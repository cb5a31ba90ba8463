"""The published results that only the results page uses. `studies.py` has the rest."""

from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, CONTEXT_KIND_TABLE

# Paper A, tables 1 and 3. The ellipsis marks the position of the question.
CONTROL_PHRASES = {
    CONTEXT_KIND_IMAGE: {"tell me …": 51.3, "answer this …": 55.7, "answer this for me …": 49.8},
    CONTEXT_KIND_TABLE: {
        "please answer …": 32.3,
        "do you know …": 31.2,
        "… please answer": 30.7,
        "… do you know": 29.5,
    },
}
# Paper A, sections 4.3 and 5.3: the top-ranked words, the relative score of an empty question, and
# the vocabulary size that retains more than half of the accuracy.
TOP_WORDS = {
    CONTEXT_KIND_IMAGE: "color many what is there how",
    CONTEXT_KIND_TABLE: "many number [tm_token] after total",
}
EMPTY_QUESTION_SCORES = {CONTEXT_KIND_IMAGE: 44.3}
HALF_ACCURACY_VOCABULARY_SIZES = {CONTEXT_KIND_IMAGE: 1, CONTEXT_KIND_TABLE: 5}

# Paper A, table 5. An asterisk marks the triggers that the paper calls irrelevant.
TRIGGERS = {
    "select": "[tm_token] many how number or total after before only",
    "prev": "before many* than* previous above how* at* most*",
    "first": "[tm_token] first before after* who* previous or* peak",
    "reset": "many total how number last least the first of",
    "count": "many how number total of* difference between long times",
    "next": "after not* many* next same* [tm_token] how* below",
    "last": "last or* after [tm_token] next the* chart* not*",
    "mfe": "most [cm_token] same*",
    "min": "least the* not*",
    "max": "most largest",
    "geq": "at more least had* over number than many",
    "print": "[tm_token]",
}
# Paper A, table 6, whose first seven rows are table 2: operators, table count, column names.
DEFAULT_PROGRAMS = {
    "reset reset max print": (109, "UNK date position points name competition notes no year venue"),
    "reset prev max print": (68, "UNK rank total bronze gold silver nation name date no"),
    "reset reset first print": (
        29,
        "name UNK notes year nationality rank location date comments hometown",
    ),
    "reset mfe first print": (25, "notes date title UNK role genre year score opponent event"),
    "reset reset min print": (17, "year height UNK name position floors notes jan jun may"),
    "reset mfe max print": (
        14,
        "opponent date result location rank site attendance notes city listing",
    ),
    "reset next first print": (10, "UNK name year edition birth death men time women type"),
    "reset reset last print": (
        9,
        "date UNK distance location name year winner japanese duration member",
    ),
    "reset prev first print": (
        7,
        "name notes intersecting kilometers location athlete nationality rank time design",
    ),
    "reset next max print": (7, "UNK ethnicity"),
    "reset mfe last print": (
        6,
        "place season UNK date division tier builder cylinders notes withdrawn",
    ),
    "reset prev last print": (
        5,
        "report date average chassis driver race builder name notes works",
    ),
    "reset prev min print": (
        4,
        "division level movements position season current gauge notes wheel works",
    ),
    "reset select last print": (3, "car finish laps led rank retired start year UNK carries"),
    "reset reset first count": (2, "UNK network owner programming"),
    "reset reset reset print": (1, "candidates district first incumbent party result"),
    "reset select select print": (1, "lifetime name nationality notable notes"),
    "reset reset last count": (1, "UNK english japanese type year"),
    "reset next last print": (1, "UNK comment"),
    "reset mfe select print": (1, "UNK length performer producer title"),
}

# Paper B. Its three networks have askwhy's variant names; prior work has the paper's names.
FULL, NO_ATTENTION, FIXED_PARSER = "full", "no-attention", "fixed-parser"
CLEVR_COLUMNS = ("overall", "exist", "count", "yes-no", "compare")
CLEVR = {
    "CNN+BoW": (48.4, 59.5, 38.9, 59.0, 47.0),
    "CNN+LSTM": (52.3, 44.1, 45.1, 56.0, 38.0),
    "CNN+LSTM+MCB": (51.4, 64.3, 44.2, 58.0, 49.0),
    "CNN+LSTM+SA": (69.6, 78.4, 50.1, 79.8, 51.6),
    "Neural Module Network": (73.2, 81.2, 55.7, 83.5, 55.7),
    "End-to-End Neural Module Network": (83.9, 86.0, 61.9, 85.5, 60.9),
    NO_ATTENTION: (76.7, 57.0, 46.5, 68.1, 47.3),
    FIXED_PARSER: (78.1, 67.2, 53.6, 77.1, 49.7),
    FULL: (86.9, 87.4, 66.0, 88.9, 67.2),
}
VQA = {
    "CNN+LSTM+MCB": (64.7,),
    "D-NMN": (57.9,),
    "Neural Module Network": (57.3,),
    "End-to-End Neural Module Network": (64.2,),
    NO_ATTENTION: (51.4,),
    FIXED_PARSER: (53.9,),
    FULL: (66.8,),
}
