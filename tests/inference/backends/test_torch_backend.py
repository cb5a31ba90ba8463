from askwhy_server.inference.backends.devices import CPU
from tests.inference.backends.cases import assert_lstm_gradients_are_deterministic


def test_recurrent_network_runs_without_cudnn_and_in_eval_mode():
    assert_lstm_gradients_are_deterministic(CPU)
