import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from askwhy_server.reference_models.dmn.scenes.rendering import (
    BACKGROUND_COLOR,
    COLORS,
    render_scene,
)
from askwhy_server.reference_models.dmn.scenes.scene_graph import (
    ATTRIBUTES,
    SceneObject,
    generate_scene,
)


def test_scenes_cover_all_object_counts_and_attribute_combinations(generated_split):
    assert {len(scene["objects"]) for scene in generated_split.scenes} == set(range(3, 11))
    objects = [item for scene in generated_split.scenes for item in scene["objects"]]
    assert len({tuple(item[name] for name in ATTRIBUTES) for item in objects}) == 96


def test_relationships_match_positions_with_margin(generated_split):
    for scene in generated_split.scenes:
        positions = np.array([item["3d_coords"] for item in scene["objects"]])
        pixels = np.array([item["pixel_coords"] for item in scene["objects"]])
        assert np.abs(positions).max() <= 3
        for relation, indices in scene["relationships"].items():
            offsets = positions @ scene["directions"][relation]
            assert indices == [np.flatnonzero(offsets - value > 0.2).tolist() for value in offsets]
        for index, (x, y, _) in enumerate(pixels):
            right, front = pixels[:, 0] >= x + 12, pixels[:, 1] >= y + 8
            assert scene["relationships"]["right"][index] == np.flatnonzero(right).tolist()
            assert scene["relationships"]["front"][index] == np.flatnonzero(front).tolist()


def test_each_object_is_one_connected_component_with_its_attributes(generated_split):
    for scene in generated_split.scenes[:100]:
        pixels = np.asarray(Image.open(generated_split.summary.images / scene["image_filename"]))
        labels, count = ndimage.label((pixels != BACKGROUND_COLOR).any(axis=2), np.ones((3, 3)))
        assert (pixels.shape, count) == ((96, 144, 3), len(scene["objects"]))
        for item in scene["objects"]:
            x, y, _ = item["pixel_coords"]
            mask = labels == labels[y, x]
            assert np.allclose(ndimage.center_of_mass(mask), (y, x), atol=0.6)
            assert (pixels[mask] == COLORS[item["color"]]).all(axis=1).any()
            assert (pixels[mask].min(axis=1) > 230).any() == (item["material"] == "metal")
            assert (mask.sum() > 200) == (item["size"] == "large")


def test_attribute_combinations_render_distinct_sprites():
    combinations = itertools.product(*ATTRIBUTES.values())
    sprites = [
        np.asarray(render_scene((SceneObject(values, 10, 10),)))[:21, :21].astype(int)
        for values in combinations
    ]
    for first, second in itertools.combinations(sprites, 2):
        assert (np.abs(first - second).max(axis=2) > 40).sum() >= 10


def test_downsampled_large_scale_matches_default_scale():
    scene = generate_scene(0, "val", 0)
    small, reduced = (
        np.asarray(render_scene(scene), int),
        np.asarray(render_scene(scene, 4).reduce(4), int),
    )
    assert np.abs(small - reduced).max() < 50


@settings(derandomize=True, deadline=None)
@given(st.integers(), st.integers(0, 10**6))
def test_coordinate_parity_keeps_splits_disjoint_for_any_seed(seed, index):
    for parity, split in enumerate(("train", "val")):
        assert sum(item.x + item.y for item in generate_scene(seed, split, index)) % 2 == parity
