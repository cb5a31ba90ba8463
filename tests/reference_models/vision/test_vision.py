import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from transformers import ResNetForImageClassification

from askwhy import InvalidInput
from askwhy_server.datasets import read_dataset
from askwhy_server.reference_models.vision.backbone import Backbone
from askwhy_server.reference_models.vision.features import cache_features
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.reference_models.vision.questions import ImageQuestion, split_by_image
from tests.reference_models.vision import tiny_resnet

RESIZE = ImageResize(4, 2)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ASKWHY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("askwhy_server.reference_models.vision.features.IMAGES_PER_SHARD", 4)
    return tmp_path / "cache"


@pytest.fixture
def images(tmp_path):
    """Ten uniform images, each with its index as its gray level."""
    paths = [tmp_path / f"{level}.png" for level in range(10)]
    for level, path in enumerate(paths):
        Image.new("L", (8, 8), level).save(path)
    return paths


class RecordingEncoder(nn.Module):
    """An identity encoder that records its inputs. The first call only measures the output size."""

    def __init__(self, before_batch=lambda encoded_levels: None):
        super().__init__()
        self.calls, self.before_batch = [], before_batch

    @property
    def encoded_levels(self):
        return sorted(level for call in self.calls[1:] for level in call)

    def forward(self, pixels):
        self.before_batch(self.encoded_levels)
        self.calls.append(pixels[:, 0, 0, 0].tolist())
        return pixels


def read_gray_levels(features, paths):
    return features.read_grids(paths)[:, 0, 0, 0].tolist()


def encode_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_features_are_read_in_requested_order(images):
    features = cache_features(images, RESIZE, nn.Identity())
    grids = features.read_grids([images[7], images[0], images[7]])
    assert (grids.shape, grids.dtype) == ((3, 2, 4, 3), torch.uint8)
    assert grids[:, 0, 0, 0].tolist() == [7, 0, 7]


def test_float16_and_uint8_shards_are_read_together(images):
    first = cache_features(images[:3], RESIZE, nn.Identity())
    (file,) = first.store.directory.glob("*.npy")
    np.save(file, np.load(file).astype(np.float16))
    assert read_gray_levels(cache_features(images, RESIZE, nn.Identity()), images) == list(
        range(10)
    )


def test_features_are_memory_mapped(images):
    features = cache_features(images, RESIZE, nn.Identity())
    assert not features.store[features.digests[images[0]]].flags.owndata


def test_only_new_image_content_is_encoded(images, tmp_path):
    cache_features(images, RESIZE, RecordingEncoder())
    moved = Path(shutil.copy(images[3], tmp_path / "moved.png"))
    Image.new("L", (8, 8), 99).save(images[5])
    features = cache_features([*images, moved], RESIZE, encoder := RecordingEncoder())
    assert encoder.encoded_levels == [99]
    assert read_gray_levels(features, [moved, images[5], images[6]]) == [3, 99, 6]


def test_cache_key_depends_on_weights_and_resize(images):
    class ScalingEncoder(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.register_buffer("factor", torch.tensor(factor))

        def forward(self, pixels):
            return pixels * self.factor

    assert read_gray_levels(cache_features(images, RESIZE, ScalingEncoder(2.0)), images[4:5]) == [8]
    assert read_gray_levels(cache_features(images, RESIZE, ScalingEncoder(3.0)), images[4:5]) == [
        12
    ]
    grids = cache_features(images, ImageResize(3, 3), ScalingEncoder(3.0)).read_grids(images)
    assert (grids.shape, grids.dtype) == ((10, 3, 3, 3), torch.float16)
    with pytest.raises(InvalidInput, match="overflow float16"):
        cache_features(images, RESIZE, ScalingEncoder(1e5))


def test_interrupted_encoding_resumes_without_repeating_images(images):
    def raise_interrupt(encoded_levels):
        if len(encoded_levels) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache_features(images, RESIZE, first := RecordingEncoder(raise_interrupt))
    features = cache_features(images, RESIZE, second := RecordingEncoder())
    assert (
        sorted(first.encoded_levels + second.encoded_levels)
        == read_gray_levels(features, images)
        == list(range(10))
    )


def test_concurrent_runs_encode_each_image_once(images):
    barrier = threading.Barrier(2, timeout=60)
    encoders = [RecordingEncoder(), RecordingEncoder()]
    for encoder in encoders:
        encoder.before_batch = lambda _, calls=encoder.calls: len(calls) == 1 and barrier.wait()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(partial(cache_features, images, RESIZE), encoders))
    assert sorted(encoders[0].encoded_levels + encoders[1].encoded_levels) == list(range(10))
    assert [read_gray_levels(features, images) for features in results] == [list(range(10))] * 2


@pytest.mark.parametrize("suffix", ["npy", "json"])
def test_truncated_cache_file_is_regenerated(images, cache_directory, suffix):
    cache_features(images, RESIZE, nn.Identity())
    file = min(cache_directory.rglob(f"*.{suffix}"))
    file.write_bytes(file.read_bytes()[:-9])
    assert read_gray_levels(cache_features(images, RESIZE, nn.Identity()), images) == list(
        range(10)
    )


def test_invalid_images_are_reported_before_encoding(images):
    images[2].unlink()
    images[8].write_bytes(images[8].read_bytes()[:45])
    with pytest.raises(InvalidInput, match=r"2 of 10 .*2\.png.*No such.*8\.png: image is trunc"):
        cache_features(images, RESIZE, encoder := RecordingEncoder())
    assert not encoder.calls


def test_full_or_inaccessible_cache_directory_is_rejected(images, cache_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=239))
    with pytest.raises(InvalidInput, match="less is free; set ASKWHY_CACHE"):
        cache_features(images, RESIZE, nn.Identity())
    monkeypatch.setenv("ASKWHY_CACHE", str(images[0]))
    with pytest.raises(InvalidInput, match="Not a directory; set ASKWHY_CACHE"):
        cache_features(images, RESIZE, nn.Identity())


def test_crop_equals_resizing_shorter_side_then_center_cropping():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 72, 3), np.uint8))
    expected = image.resize((48, 32), Image.Resampling.BILINEAR).crop((10, 2, 38, 30))
    actual = ImageResize(28, 28, 28 / 32).decode_pixels(encode_png(image))
    assert np.abs(actual - np.asarray(expected, int)).max() <= 1


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 0.875, 1]))
def test_any_image_size_is_resized_to_output_size(width, height, crop):
    pixels = ImageResize(21, 14, crop).decode_pixels(
        encode_png(Image.new("RGB", (width, height), (1, 2, 3)))
    )
    assert pixels.shape == (14, 21, 3)
    assert (pixels == (1, 2, 3)).all()


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_backbone_matches_stock_resnet(tmp_path, layer_type):
    source = tiny_resnet.save_resnet(tmp_path / "resnet", layer_type=layer_type)
    pixels = torch.randint(0, 256, (2, 32, 48, 3), dtype=torch.uint8)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    normalized = ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2)
    stock = ResNetForImageClassification.from_pretrained(source).eval()
    for stages in (1, 2):
        expected = stock(normalized, output_hidden_states=True).hidden_states[stages]
        backbone = Backbone.from_pretrained(source, stages)
        restored = Backbone.from_architecture(json.loads(json.dumps(backbone.architecture)))
        restored.load_state_dict(backbone.state_dict())
        actual = restored.train()(pixels)
        assert actual.shape[-1] == restored.channels
        assert not actual.requires_grad
        torch.testing.assert_close(actual, expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4)


def test_non_resnet_backbone_is_rejected_with_its_model_type(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InvalidInput, match="it is a bert, not a ResNet"):
        Backbone.from_pretrained(str(tmp_path))


def test_holdout_split_is_disjoint_by_image_content():
    digests = {Path(f"{index}.png"): f"content {index % 20}" for index in range(60)}
    train, dev = split_by_image([ImageQuestion("Why?", path, ("so",)) for path in digests], digests)
    assert (len(train), len(dev)) == (54, 6)
    assert not {digests[question.image] for question in train} & {
        digests[question.image] for question in dev
    }
    with pytest.raises(InvalidInput, match="about one image"):
        split_by_image(train[:1], digests)


@pytest.mark.parametrize(
    ("split", "image"),
    [
        ("train2015", "abstract_v002_train2015_000000000007.png"),
        ("val2017", "scene_img_abstract_v002_val2017/abstract_v002_val2015_000000000007.png"),
    ],
)
def test_vqa_abstract_scene_images_are_located(tmp_path, split, image):
    path = tmp_path / f"OpenEnded_abstract_v002_{split}_questions.json"
    record = {"image_id": 7, "question": "Who sits?", "question_id": 70}
    path.write_text(json.dumps({"questions": [record]}))
    with pytest.raises(InvalidInput, match=f"unpack the scene_img_abstract_v002_{split}"):
        read_dataset(path)
    (tmp_path / image).parent.mkdir(exist_ok=True)
    (tmp_path / image).write_text("pixels")
    assert [example.image for example in read_dataset(path).examples] == [tmp_path / image]
