"""CUDA graphs, which replace the many kernel launches that bound a small batch with one.

A graph has one shape and reads fixed buffers, so a batch is padded to the smallest bucket.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from askwhy_server.inference.batch import AnyBatch, get_named_tensors
from askwhy_server.inference.network import Padding

# A prediction with its baseline is 2 rows, and an explanation's first round is 17.
ROW_COUNTS = (2, 4, 8, 17, 32)
TOKEN_COUNTS = (64, 128, 192, 256, 384)
# A larger batch saturates a GPU without a graph, which would hold its memory permanently.
MAX_BUCKET_TOKENS = 17 * 384

type Shape = tuple[int, int]
"""Rows and tokens."""
type Step = Callable[[], tuple[Tensor, ...]]


class GraphCapturer(Protocol):
    def capture_step(self, step: Step) -> Step:
        """A function that replays `step`. Its outputs are valid until the next replay of any."""


def list_bucket_shapes(max_tokens: int) -> list[Shape]:
    """In ascending order of size."""
    lengths = {min(length, max_tokens) for length in TOKEN_COUNTS}
    shapes = [
        (r, length) for r in ROW_COUNTS for length in lengths if r * length <= MAX_BUCKET_TOKENS
    ]
    return sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape))


def pad_batch(batch: AnyBatch, padding: Padding, shape: Shape) -> AnyBatch:
    """Pad tokens with zeros, and repeat rows: an all-zero row would attend to nothing."""
    row_indices = torch.arange(shape[0]) % len(batch.alphas)

    def pad_tensor(name: str, tensor: Tensor) -> Tensor:
        if name in padding.token_fields:
            tensor = functional.pad(tensor, (0, shape[1] - tensor.shape[1]))
        return tensor.index_select(0, row_indices)

    return batch.map_rows(pad_tensor)


class BucketedGraph:
    """One graph of a network, captured at each bucket's shape."""

    def __init__(
        self,
        forward: Callable[[AnyBatch], tuple[Tensor, ...]],
        example: AnyBatch,
        padding: Padding,
        device: torch.device,
        capturer: GraphCapturer,
    ) -> None:
        # A network that reads a tensor's value cannot be captured, and a failed capture can leave
        # the allocator unusable. Fake tensors detect that safely.
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        fake_batch = example.map_rows(lambda _, tensor: mode.from_tensor(tensor.to(device)))
        with mode:
            forward(fake_batch)

        self._padding, min_tokens = padding, example.alphas.shape[1]
        self.shapes = [s for s in list_bucket_shapes(padding.max_tokens) if s[1] >= min_tokens]
        self._steps: dict[Shape, tuple[dict[str, Tensor], Step]] = {}
        for shape in reversed(self.shapes):  # The smaller graphs then reuse the largest's memory.
            buffers = pad_batch(example, padding, shape).map_rows(lambda _, t: t.to(device))
            replay = capturer.capture_step(partial(forward, buffers))
            self._steps[shape] = get_named_tensors(buffers), replay

    def replay_step(self, batch: AnyBatch) -> tuple[Tensor, ...] | None:
        """The outputs for `batch`, or None if it fits no bucket."""
        row_count, token_count = batch.alphas.shape
        shape = next((s for s in self.shapes if s[0] >= row_count and s[1] >= token_count), None)
        if shape is None:
            return None
        buffers, replay = self._steps[shape]
        for name, tensor in get_named_tensors(pad_batch(batch, self._padding, shape)).items():
            buffers[name].copy_(tensor)
        return tuple(output[:row_count, ..., :token_count].clone() for output in replay())


class CudaGraphCapturer:
    """Its graphs share one memory pool, so they must be replayed one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture_step(self, step: Step) -> Step:
        graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        # This block also restores the stream after a failed capture, which `graph` does not.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for _ in range(3):  # Libraries allocate workspaces on first use, but not in a capture.
                step()
            # Another model may be using the GPU from another thread.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                outputs = step()
        main_stream.wait_stream(self._stream)

        def replay_graph() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay_graph
