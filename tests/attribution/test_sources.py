"""Source scores, compared with stock transformers and with real deletion."""

import io
import math

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from askwhy import InvalidInput
from askwhy.requests import make_context
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy.v1.types_pb2 import Source
from askwhy_server import local
from askwhy_server.attribution import source_attribution
from askwhy_server.context.kinds import parse_context
from askwhy_server.inference.adapters.generative import prefix_attention
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.messages import TEXT_PROMPT
from askwhy_server.loading.loader import load_model
from tests import tiny

DOCUMENTS = [
    "The weather was mild. The ball is red.",
    {"id": "kb-17", "title": "Kell bridge", "text": tiny.PASSAGE},
]
TEXTS = [DOCUMENTS[0], tiny.PASSAGE]
TABLE = b"Bridge,Builder\nKell,Mara Voss\nOrn,Ivo Brandt\nTay,Ana Lund\n"


def compute_stock_log_prob(model, tokenizer, context, answer_ids, sources=(), biases=None):
    """One uncached pass in which the tokens from the question on see each source with its bias."""
    content = TEXT_PROMPT.format(context=context, question=tiny.QUESTION)
    messages = [{"role": "user", "content": content}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids = torch.tensor([[*encoding.input_ids, *answer_ids[:-1]]])
    mask = torch.full((ids.shape[1],) * 2, -1e9).triu(1)
    ends = np.array(encoding.offset_mapping)[:, 1]
    first_query = int(np.searchsorted(ends, text.index(tiny.QUESTION), "right"))
    for index, source in enumerate(sources):
        start = text.index(source.text)
        keys = np.flatnonzero((ends > start) & (ends <= start + len(source.text)))
        mask[first_query:, keys] = mask[first_query:, keys] + biases[index]
    logits = model(ids, attention_mask=mask[None, None], use_cache=False).logits
    return logits[0, -len(answer_ids) :].log_softmax(-1)[range(len(answer_ids)), answer_ids].sum()


def load_stock_model(directory):
    model = hf.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    return model, hf.AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("recomputes_weights", [False, True])
def test_decoder_source_gradients_equal_those_of_a_stock_attention_mask(
    recomputes_weights, tiny_model, monkeypatch
):
    if recomputes_weights:
        monkeypatch.setattr(prefix_attention, "_MAX_STORED_WEIGHT_KEYS", 0)
    runner = load_model(tiny_model("llama"), ModelSettings(device="cpu", max_answer_tokens=4))
    message = make_context(documents=DOCUMENTS)
    context = parse_context(message)
    sources = context.list_sources()
    (prediction,) = runner.predict_sync(message, [Query(question=tiny.QUESTION)])
    request = GradientsRequest(
        context=message,
        question=tiny.QUESTION,
        target=prediction.target,
        positions=[0.75],
        sources=sources,
    )
    actual = runner.run_sync(runner.preprocess_gradients(request))

    alphas = torch.full((len(sources),), 0.75, requires_grad=True)
    arguments = context.format_text(), list(prediction.target.ids), sources, -8 * (1 - alphas)
    expected = compute_stock_log_prob(*load_stock_model(tiny_model("llama")), *arguments)
    assert actual.log_probabilities[0] == pytest.approx(expected.item(), abs=1e-4)
    assert actual.slopes == pytest.approx(torch.autograd.grad(expected, alphas)[0], abs=1e-3)


@pytest.mark.parametrize("family", ["t5", "blip"])
def test_cross_attention_source_gradients_equal_finite_differences(family, tiny_model):
    runner = load_model(tiny_model(family), ModelSettings(device="cpu", max_answer_tokens=3))
    content = {"image": tiny.draw_image()} if family == "blip" else {"documents": DOCUMENTS}
    context = make_context(**content)
    sources = parse_context(context).list_sources()
    (prediction,) = runner.predict_sync(context, [Query(question=tiny.QUESTION)])
    request = GradientsRequest(
        context=context,
        question=tiny.QUESTION,
        target=prediction.target,
        positions=[0.69, 0.7, 0.71, 1],
        sources=sources[:2],
    )
    response = runner.run_sync(runner.preprocess_gradients(request))
    before, _, after, at_input = response.log_probabilities
    assert at_input == pytest.approx(prediction.log_probability, abs=1e-4)
    assert abs(after - before) > 1e-4
    assert sum(response.slopes[2:4]) == pytest.approx((after - before) / 0.02, rel=0.03)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bert"])
def test_sources_are_slices_of_their_documents_and_sum_to_document_scores(family, tiny_client):
    explanation = tiny_client(family).explain(tiny.QUESTION, documents=DOCUMENTS)
    sources = explanation.sources
    assert [source.document_index for source in sources] == [0, 0, 1, 1]
    assert all(s.text == TEXTS[s.document_index][s.start : s.end] for s in sources)
    assert [document.id for document in explanation.documents] == ["0", "kb-17"]
    expected = [sources[0].score + sources[1].score, sources[2].score + sources[3].score]
    assert [document.score for document in explanation.documents] == pytest.approx(expected)
    assert any(expected)
    assert sum(abs(word.share) for word in explanation.words) == pytest.approx(1)


def test_sentences_share_the_score_of_their_title(tiny_model, monkeypatch):
    monkeypatch.setattr(
        source_attribution, "_integrate_in_two_stages", source_attribution._integrate_path
    )
    with local(tiny_model("llama"), device="cpu", max_answer_tokens=4) as client:
        sources = client.explain(tiny.QUESTION, documents=DOCUMENTS, attribute="context").sources
        answer_ids = list(client.predict(tiny.QUESTION, documents=DOCUMENTS).target.ids)
    text = parse_context(make_context(documents=DOCUMENTS)).format_text()
    features, stock = (
        [*sources, Source(text="Kell bridge\n")],
        load_stock_model(tiny_model("llama")),
    )
    expected = torch.zeros(len(features))
    for bias, width in (-6, 4), (-3, 2), (-1, 2):
        biases = torch.full((len(features),), float(bias), requires_grad=True)
        log_prob = compute_stock_log_prob(*stock, text, answer_ids, features, biases)
        expected += width * torch.autograd.grad(log_prob, biases)[0]
    assert abs(expected[-1]) > 0.01
    expected[2:4] += expected[-1] / 2
    assert [source.score for source in sources] == pytest.approx(expected[:-1].tolist(), abs=1e-3)


def test_attribute_selects_the_question_the_context_or_both(tiny_client):
    client = tiny_client("llama")
    default = client.explain(tiny.QUESTION, passage=tiny.PASSAGE)
    context = client.explain(tiny.QUESTION, passage=tiny.PASSAGE, attribute="context")
    both = client.explain(tiny.QUESTION, passage=tiny.PASSAGE, attribute="both")
    assert (len(default.sources), len(context.words), len(context.sources)) == (0, 0, 2)
    for actual, expected in ((both.words, default.words), (both.sources, context.sources)):
        assert [item.score for item in actual] == pytest.approx([item.score for item in expected])


def test_context_log_ratio_and_deletions_equal_real_predictions(tiny_client):
    client, sentences = tiny_client("llama"), ["The ball is red.", "Mara Voss built it."]
    options = {"answer": "Mara Voss", "attribute": "context", "verify": True}
    explanation = client.explain(tiny.QUESTION, documents=sentences, **options)
    without = client.explain(tiny.QUESTION, documents=[], answer="Mara Voss", steps=1)
    assert explanation.no_context_answer == client.predict(tiny.QUESTION, documents=[]).answer
    expected_ratio = math.log(explanation.probability / without.probability)
    assert explanation.context_log_ratio == pytest.approx(expected_ratio, abs=1e-3)
    top_index = int(np.argmax([source.score for source in explanation.sources]))
    first, second = explanation.source_deletions
    assert list(first.source_indices) == [top_index]
    assert (
        first.answer == client.predict(tiny.QUESTION, documents=[sentences[1 - top_index]]).answer
    )
    assert second.probability == pytest.approx(without.probability, rel=1e-3)


def test_focus_is_the_conditional_probability_of_its_tokens(tiny_client, tiny_model):
    options = {"answer": "Mara Voss built", "focus": "Voss", "attribute": "both"}
    client = tiny_client("llama")
    explanation = client.explain(tiny.QUESTION, passage=tiny.PASSAGE, **options)
    model, tokenizer = load_stock_model(tiny_model("llama"))
    runner = load_model(tiny_model("llama"), ModelSettings(device="cpu"))
    query = Query(question=tiny.QUESTION, answer="Mara Voss built")
    ids = list(runner.predict_sync(make_context(passage=tiny.PASSAGE), [query])[0].target.ids)
    end = next(n for n in range(len(ids)) if tokenizer.decode(ids[:n]).endswith("Voss"))
    start = next(n for n in range(len(ids)) if tokenizer.decode(ids[:n]).endswith("Mara"))
    prefix, whole = (
        compute_stock_log_prob(model, tokenizer, tiny.PASSAGE, ids[:n]) for n in (start, end)
    )
    assert explanation.answer == "Mara Voss built"
    assert explanation.probability == pytest.approx((whole - prefix).exp().item(), rel=1e-3)


@pytest.mark.parametrize("model", ["bert", "qanet"])
def test_extractive_model_names_the_document_of_its_span(model, tiny_model):
    with local(model if model == "qanet" else tiny_model(model), device="cpu") as client:
        explanation = client.explain(tiny.QUESTION, documents=DOCUMENTS, answer="Mara Voss")
        assert client.predict(tiny.QUESTION, documents=[]).no_answer
    assert explanation.document_index == 1
    assert tiny.PASSAGE[explanation.span.start : explanation.span.end] == "Mara Voss"
    assert max(explanation.sources, key=lambda source: source.score).text.startswith("Mara Voss")


def test_group_deletion_finds_the_one_sentence_that_matters_among_many():
    sentences = [f"Crate {number} holds sand." for number in range(60)]
    sentences[37] = "Mara Voss built the Kell bridge in 1911."
    with local("qanet", device="cpu") as client:
        explanation = client.explain(tiny.QUESTION, documents=sentences, attribute="context")
    assert explanation.answer == "Mara Voss"
    assert np.argmax([document.score for document in explanation.documents]) == 37


def test_table_rows_are_scored_by_deletion():
    with local("neural-programmer", device="cpu") as client:
        explanation = client.explain("Who was the builder of Orn?", table=TABLE, attribute="both")
    assert explanation.answer == "Ivo Brandt"
    assert [source.row_index for source in explanation.sources] == [0, 1, 2]
    assert np.argmax([source.score for source in explanation.sources]) == 1


def test_deleting_a_row_does_not_turn_a_total_into_data():
    table = b"Nation,Gold\nNorway,14\nKell,3\nTarn,8\nTotal,25\n"
    with local("neural-programmer", device="cpu") as client:
        explanation = client.explain(
            "Which nation won the most gold?", table=table, attribute="both"
        )
    assert explanation.answer == "Norway"
    assert [source.score > 1 for source in explanation.sources] == [True, False, False, False]


def test_deleting_a_background_region_changes_no_pixel():
    image, file = Image.new("RGB", (40, 40), (10, 20, 30)), io.BytesIO()
    image.paste((250, 0, 0), (0, 0, 10, 10))
    image.save(file, "PNG")
    context = parse_context(make_context(image=file.getvalue()))
    edited, background = (
        parse_context(context.delete_sources(context.list_sources(), {index})[0]).decode()
        for index in (0, 5)
    )
    assert background.tobytes() == image.tobytes()
    assert edited.getcolors() == [(1600, (10, 20, 30))]


def test_image_regions_tile_the_image(tiny_client):
    image = tiny.draw_image()
    explanation = tiny_client("blip").explain("What color?", image=image, attribute="context")
    coverage = np.zeros((48, 64), int)
    for box in (source.box for source in explanation.sources):
        coverage[box.top : box.bottom, box.left : box.right] += 1
    assert (coverage == 1).all()
    assert len({source.score for source in explanation.sources}) > 8


def test_strongest_regions_have_the_effect_of_their_real_deletion(tiny_client):
    client, message = tiny_client("blip"), make_context(image=tiny.draw_image())
    explanation = client.explain("What color?", context=message, answer="red", attribute="context")
    context, is_exact = parse_context(message), []
    for index, source in enumerate(explanation.sources):
        edited, _ = context.delete_sources(explanation.sources, {index})
        deleted = client.explain("What color?", context=edited, answer="red", steps=1)
        effect = math.log(explanation.probability / deleted.probability)
        is_exact.append(source.score == pytest.approx(effect, abs=1e-4))
    assert sum(is_exact) >= 11


def test_system_message_history_and_document_ids_are_in_the_cache_key(tiny_client):
    variants = [
        {"documents": TEXTS},
        {"documents": TEXTS, "system": "red"},
        {"documents": TEXTS, "history": [{"role": "user", "content": "red"}]},
        {"documents": TEXTS, "history": [{"role": "assistant", "content": "red"}]},
        {"documents": TEXTS[::-1]},
    ]
    client = tiny_client("llama")
    assert len({client.explain(tiny.QUESTION, **v).probability for v in variants}) == len(variants)
    renamed = [{"id": "a", "text": TEXTS[0]}, TEXTS[1]]
    assert client.explain(tiny.QUESTION, documents=renamed).documents[0].id == "a"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"documents": ["a", " "]}, r"documents\[1\] is empty"),
        ({"documents": [], "history": [{"role": "tool", "content": "a"}]}, "unknown role 'tool'"),
        ({"documents": TEXTS, "answer": "red", "focus": "blue"}, "focus 'blue' is not in"),
        ({"documents": TEXTS, "attribute": "words"}, "attribute"),
        ({"documents": "one string"}, "documents"),
    ],
)
def test_bad_input_is_refused_by_name(options, cause, tiny_client):
    with pytest.raises(InvalidInput, match=cause):
        tiny_client("llama").explain(tiny.QUESTION, **options)


def test_answer_without_context_is_reported_when_it_is_the_same(tiny_client):
    client = tiny_client("llama")
    expected = client.predict(tiny.QUESTION, documents=[])
    explanation = client.explain(tiny.QUESTION, documents=[], attribute="context")
    assert explanation.no_context_answer == explanation.answer == expected.answer
    assert explanation.context_log_ratio == pytest.approx(0, abs=1e-4)
    other = client.explain(tiny.QUESTION, documents=[], answer="Mara Voss", attribute="context")
    assert not other.HasField("no_context_answer")
