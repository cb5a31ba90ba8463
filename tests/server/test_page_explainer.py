"""The route that the web page calls, without a browser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy.errors import Unsupported
from askwhy.rendering.markup import create_element
from askwhy_server.attribution import explainer
from askwhy_server.server.http.page_view import convert_to_nodes
from tests.server.http_client import BODY, send_request, start_server


def request_stages(server, body=BODY):
    text = send_request(server.http_url, "/ui/explain", body).text
    return [json.loads(line) for line in text.splitlines()]


@given(st.lists(st.sampled_from([*"<>&\"' \r\n;#a😀", "&amp;", "</p>", "<!--"]), min_size=1))
def test_nodes_keep_text_and_attributes_verbatim(parts):
    text = "".join(parts)
    markup = create_element("p", create_element("img", alt=text), text), text
    assert convert_to_nodes(markup) == [["p", {}, ["img", {"alt": text}], text], text]


def test_model_server_gives_an_answer_without_scores_or_attacks():
    with start_server("model") as server:
        description, stage = request_stages(server)
        body = {"context": BODY["context"], "queries": [{"question": BODY["question"]}]}
        (prediction,) = send_request(server.http_url, stage["path"], body).json["predictions"]
    assert description["attacks"] == []
    assert (stage["view"]["answer"], stage["view"]["words"]) == (prediction["answer"], [])
    assert stage["view"]["warnings"] == ["This server only answers."]


@pytest.mark.parametrize("has_answer", [False, True])
def test_unsupported_explanation_falls_back_only_to_the_models_own_answer(monkeypatch, has_answer):
    def refuse(*_):
        raise Unsupported("no gradients")

    monkeypatch.setattr(explainer, "compute_explanation", refuse)
    with start_server() as server:
        _, stage = request_stages(server, BODY | ({"answer": "Voss"} if has_answer else {}))
    if has_answer:
        assert stage["failure"]["message"] == "no gradients"
    else:
        assert stage["view"]["warnings"] == ["There are no scores: no gradients."]
