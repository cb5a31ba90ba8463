from concurrent.futures import ThreadPoolExecutor

import grpc

from askwhy import Client
from askwhy.v1 import model_pb2, model_pb2_grpc
from askwhy_server.audit.evaluation import evaluate_examples
from askwhy_server.datasets import METRICS, Dataset, Example


class CancelFirstCallServicer(model_pb2_grpc.ModelServiceServicer):
    has_cancelled = False

    def Describe(self, request, context):
        return model_pb2.DescribeResponse()

    def Predict(self, request, context):
        if not self.has_cancelled:
            self.has_cancelled = True
            context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")
        return model_pb2.PredictResponse(predictions=[model_pb2.Prediction(answer="Voss")])


def test_cancelled_call_is_retried_and_not_scored_as_wrong():
    server = grpc.server(ThreadPoolExecutor(1))
    model_pb2_grpc.add_ModelServiceServicer_to_server(CancelFirstCallServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    examples = [Example("1", "Who?", ("Voss",), passage="Voss did.")]
    try:
        with Client(f"127.0.0.1:{port}") as client:
            dataset = Dataset(examples, [], METRICS["f1"], "")
            result = evaluate_examples(client, dataset, examples, lambda: None)
    finally:
        server.stop(None)
    assert (result.score, result.refused) == (100, 0)
