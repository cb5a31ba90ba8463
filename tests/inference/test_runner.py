from unittest import mock

from askwhy.v1.model_pb2 import GradientsRequest
from askwhy.v1.types_pb2 import Context
from askwhy_server import local
from askwhy_server.inference.adapters.generative.blip import BlipNetwork
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests.tiny import PASSAGE, QUESTION, draw_image


def test_gradient_row_is_cached_by_context_question_and_target():
    runner = load_model("examples.sentence_picker:build", ModelSettings())
    requests = [
        GradientsRequest(
            context=Context(passage=PASSAGE + suffix),
            question="Who built it?",
            target={"ids": [target_id]},
            positions=[0.5],
        )
        for suffix, target_id in (("", 0), ("", 0), ("", 1), (" Who knows.", 0))
    ]
    adapter = runner.adapter
    with mock.patch.object(adapter, "tokenize_question", wraps=adapter.tokenize_question) as spy:
        responses = [runner.run_sync(runner.preprocess_gradients(request)) for request in requests]
    assert spy.call_count == 3
    assert responses[0] == responses[1]
    assert len({response.log_probabilities[0] for response in responses}) == 3


def test_image_is_encoded_once_for_all_alphas_and_questions(tiny_model):
    with (
        local(tiny_model("blip"), max_answer_tokens=2) as client,
        mock.patch.object(BlipNetwork, "encode_image", wraps=BlipNetwork.encode_image) as spy,
    ):
        red_explanation = client.explain(QUESTION, image=draw_image())
        client.explain("Who?", image=draw_image())
        assert spy.call_count == 1
        blue_explanation = client.explain(QUESTION, image=draw_image("blue"))
        assert spy.call_count == 2
    assert blue_explanation.probability != red_explanation.probability
