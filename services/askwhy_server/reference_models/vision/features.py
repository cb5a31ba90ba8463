"""Encodes each image once, and streams the cached features from disk during training."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import Timeout
from torch import Tensor, nn

from askwhy.channel import read_file
from askwhy.errors import InvalidInput
from askwhy.limits import MAX_IMAGE_BYTES
from askwhy_server.context.image import read_image
from askwhy_server.inference.backends.devices import CPU
from askwhy_server.inference.backends.torch_backend import compute_weights_digest
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.reference_models.vision.shards import FeatureArray, ShardStore

FORMAT = 1
"""Increment it when the same encoder, resize and image would give different features."""
IMAGES_PER_SHARD = 256
_CPU_BATCH_PIXELS, _CUDA_BATCH_PIXELS = 4 * 224**2, 64 * 448**2
_MAX_REPORTED_ERRORS = 3

type Log = Callable[[str], None]


@dataclass(frozen=True)
class CachedFeatures:
    """The cached features of a set of image files."""

    store: ShardStore
    digests: Mapping[Path, str]
    """The content digest of each image. Copies of an image have the same digest."""

    def read_grids(self, images: Iterable[Path]) -> Tensor:
        """Read the float16 or uint8 features [image, y, x, channel] of `images`. Thread-safe."""
        return torch.from_numpy(np.stack([self.store[self.digests[path]] for path in images]))


def cache_features(
    images: Iterable[Path],
    resize: ImageResize,
    encoder: nn.Module,
    device: torch.device = CPU,
    log: Log = lambda _: None,
) -> CachedFeatures:
    """Apply `resize` and `encoder`, on `device`, to each of `images` that is not cached yet.

    All images are validated first. Processes that share the cache directory divide the work
    through file locks. `log` receives progress messages.
    """
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "askwhy")
    cache_directory = Path(os.environ.get("ASKWHY_CACHE") or default_directory).expanduser()
    # repr() includes the layers' strides, which the weights do not determine.
    identity = [FORMAT, asdict(resize), repr(encoder), compute_weights_digest(encoder)]
    cache_key = xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())
    try:
        store = ShardStore(cache_directory / "features" / cache_key)
        digests = check_images(images, log, store)
        paths = {digest: path for path, digest in digests.items()}
        if store.find_missing(paths):
            _populate_store(store, paths, partial(_encode_images, resize, encoder, device), log)
    except OSError as error:
        raise InvalidInput(
            f"cannot store image features in {cache_directory}: {error.strerror or error}; "
            "set ASKWHY_CACHE to another directory"
        ) from None
    return CachedFeatures(store, digests)


def check_images(
    images: Iterable[Path], log: Log, valid_digests: Container[object] = ()
) -> dict[Path, str]:
    """Return the digest of each of `images`, or raise `InvalidInput` if any cannot be decoded.

    An image whose digest is in `valid_digests` is not decoded. `log` receives a progress message.
    """

    def check_image(path: Path) -> str | InvalidInput:
        try:
            data = read_file(path, MAX_IMAGE_BYTES)
        except InvalidInput as error:
            return error
        try:
            if (digest := xxhash.xxh3_128_hexdigest(data)) not in valid_digests:
                read_image(data)
        except InvalidInput as error:
            return InvalidInput(f"{path}: {error}")
        return digest

    paths = list(dict.fromkeys(images))
    log(f"Checking {len(paths):,} images")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(check_image, paths))
    if errors := [str(result) for result in results if isinstance(result, InvalidInput)]:
        raise InvalidInput(
            f"{len(errors):,} of {len(paths):,} images cannot be used; replace them or remove "
            f"their questions: {'; '.join(errors[:_MAX_REPORTED_ERRORS])}"
        )
    return dict(zip(paths, map(str, results), strict=True))


def _encode_images(
    resize: ImageResize, encoder: nn.Module, device: torch.device, paths: Sequence[Path]
) -> FeatureArray:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        images = pool.map(
            resize.decode_pixels, (read_file(path, MAX_IMAGE_BYTES) for path in paths)
        )
        pixels = torch.from_numpy(np.stack(list(images)))
    batch_pixels = _CUDA_BATCH_PIXELS if device.type == "cuda" else _CPU_BATCH_PIXELS
    batches = pixels.split(max(1, batch_pixels // (resize.width * resize.height)))
    encoder.to(device)
    with torch.no_grad():
        grids = torch.cat([encoder(batch.to(device)) for batch in batches])
    if grids.is_floating_point() and not (grids := grids.half()).isfinite().all():
        raise InvalidInput("the backbone's features overflow float16; use another backbone")
    return grids.numpy(force=True)


def _populate_store(
    store: ShardStore,
    paths: Mapping[str, Path],
    encode: Callable[[Sequence[Path]], FeatureArray],
    log: Log,
) -> None:
    """Add the features that `store` lacks. `paths` maps each image's digest to its file."""
    bytes_per_image = encode([next(iter(paths.values()))]).nbytes
    store.refresh_index()
    required_bytes = bytes_per_image * len(store.find_missing(paths))
    if required_bytes > shutil.disk_usage(store.directory).free:
        raise OSError(errno.ENOSPC, f"they need {required_bytes / 1e9:,.1f} GB, and less is free")

    # Groups include cached images, so that every process and every retry uses the same locks.
    groups = list(batched(sorted(paths), IMAGES_PER_SHARD))
    for timeout in (0, -1):  # The first pass skips locked groups, and the second waits for them.
        for group in filter(store.find_missing, groups):
            with suppress(Timeout), store.create_lock(group, timeout):
                store.refresh_index()
                if missing := store.find_missing(group):
                    store.add_shard(missing, encode([paths[digest] for digest in missing]))
                    done_count = len(paths) - len(store.find_missing(paths))
                    log(f"Encoded {done_count:,} of {len(paths):,} images into {store.directory}")
