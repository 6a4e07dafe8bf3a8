"""Images are prepared as the preprocessor_config.json beside the model says."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from PIL import Image

from exact8.graph.ports import NodeArg
from exact8.quantizer.data import Preparation, open_samples

OPEN = ["n", 3, "h", "w"]
ORANGE = (255, 102, 0)
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PILLOW = {"use_fast": False} if transformers.__version__.startswith("4.") else {"backend": "pil"}


def named(name, **settings):
    return {"image_processor_type": f"{name}ImageProcessor"} | settings


def old(name, **settings):
    return {"feature_extractor_type": f"{name}FeatureExtractor"} | settings


def sides(height, width):
    return {"height": height, "width": width}


CONFIGS = {
    "vit": named("ViT", size=sides(24, 40)),
    "vit, old": old("ViT", size=32, resample=0, do_normalize=False),
    "vit, fast": {"image_processor_type": "ViTImageProcessorFast", "size": sides(8, 8), "do_center_crop": None},
    "vit, as it is": named("ViT", do_resize=False, do_rescale=False),
    "resnet": old("ConvNext", size=32, crop_pct=0.8, resample=3, **IMAGENET),
    "convnext, large": named("ConvNext", size={"shortest_edge": 384}),
    "clip": old("CLIP", size=32, crop_size=32, do_center_crop=True, processor_class="CLIPProcessor"),
    "dinov2": named("Bit", size={"shortest_edge": 36}, crop_size=sides(28, 28), do_convert_rgb=True, **IMAGENET),
    "deit": old("DeiT", size=40, crop_size=32, do_center_crop=True),
    "beit": old("Beit", size=32, crop_size=24, do_center_crop=False, reduce_labels=True),
    "siglip": named("Siglip", size=sides(32, 32), rescale_factor=0.01),
    "segformer": old("Segformer", size=32, resample=2, reduce_labels=True),
    "mobilenet v1": named("MobileNetV1", size={"shortest_edge": 36}, crop_size=sides(32, 32)),
    "mobilenet v2": named("MobileNetV2"),
    "mobilevit": old("MobileViT", size=36, crop_size=32, do_center_crop=True, do_flip_channels=True, resample=2),
    "mobilevit, rgb": named("MobileViT", size=36, crop_size=32, do_flip_channel_order=False),
    "glpn": old("GLPN", size_divisor=16, do_rescale=True, do_resize=True, resample=2),
    "efficientnet": named("EfficientNet", size=sides(32, 32), include_top=True, resample=0, **IMAGENET),
    "efficientnet, offset": named("EfficientNet", size=32, rescale_offset=True, rescale_factor=1 / 127.5),
    "dpt": named("DPT", size=sides(42, 42), keep_aspect_ratio=True, ensure_multiple_of=14, size_divisor=None),
    "dpt, padded": named("DPT", do_resize=False, do_pad=True, size_divisor=32),
    "detr": named("Detr", size={"shortest_edge": 40, "longest_edge": 50}, format="coco_detection"),
    "detr, old": old("Detr", size=40, max_size=50),
}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)) for size in ((50, 75), (91, 47))]
    for index, image in enumerate(images):
        image.save(f"photos/{index}.png")
    Image.new("RGB", (60, 40), ORANGE).save("orange.png")
    return images


def save(config, name="preprocessor_config.json"):
    Path(name).write_text(json.dumps(config, indent=2))


def samples(path, shape=OPEN, kind="float", *others, **options):
    return open_samples([path], [NodeArg("x", f"tensor({kind})", shape), *others], Preparation(".", **options))


def pixels(*arguments, **options):
    return [feed["x"] for feed in samples(*arguments, **options)]


def reference(images):
    return transformers.AutoImageProcessor.from_pretrained(".", **PILLOW)(images, return_tensors="np")


@pytest.mark.filterwarnings("ignore:::transformers", "ignore::FutureWarning")
@pytest.mark.parametrize("name", CONFIGS)
def test_pixels_are_those_of_transformers(photos, name):
    save(CONFIGS[name])
    for ours, image in zip(pixels("photos"), photos, strict=True):
        np.testing.assert_array_equal(ours, reference(image)["pixel_values"].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("config", "size", "colour", "note"),
    [
        (CONFIGS["vit"], (24, 40), [1, -0.2, -1], "gives 24 x 40. Values from 0 to 1 are normalised with mean 0.5,0.5"),
        (CONFIGS["mobilevit"], (32, 32), [0, 0.4, 1], "mean 0,0,0 and std 1,1,1. Channels are in BGR order."),
        (old("MobileViT", size=8, crop_size=8, do_flip_channels=False), (8, 8), [1, 0.4, 0], "gives 8 x 8"),
        (CONFIGS["glpn"], (32, 48), [1, 0.4, 0], "(GLPNImageProcessor), which gives sizes that depend on the image"),
        (named("EfficientNet", size=8), (8, 8), [2, -0.4, -2], "std 0.25,0.25,0.25"),
        ({"size": 8, "image_mean": 0, "image_std": 0.5}, (8, 8), [2, 0.8, 0], "which names no processor"),
        ({"do_normalize": False}, (224, 224), [1, 0.4, 0], "cropped to 224 x 224, and otherwise follow"),
    ],
)
def test_pixels_worked_out_by_hand(config, size, colour, note):
    save(config)
    (values,) = pixels("orange.png")
    assert values.shape == (1, 3, *size)
    np.testing.assert_allclose(values[0].transpose(1, 2, 0), np.broadcast_to(colour, (*size, 3)), atol=1e-6)
    assert note in samples("orange.png").notes[0]


def test_the_models_type_stands_in_for_the_processors_name():
    save(CONFIGS["resnet"])
    wanted = pixels("photos")
    save({key: value for key, value in CONFIGS["resnet"].items() if key != "feature_extractor_type"})
    with pytest.raises(
        ValueError, match="'crop_pct', which is not followed for a file without an image_processor_type"
    ):
        pixels("photos")
    save({"model_type": "resnet"}, "config.json")
    np.testing.assert_array_equal(pixels("photos"), wanted)


def test_a_nested_processor_comes_first_however_it_was_saved():
    save(named("ViT", size=8))
    save({"processor_class": "CLIPProcessor"}, "processor_config.json")
    assert pixels("orange.png")[0].shape == (1, 3, 8, 8)
    nested = json.dumps({"image_processor": named("ViT", size=4)}, indent=2)
    Path("processor_config.json").write_text(nested, "utf-8-sig", newline="\r\n")
    assert pixels("orange.png")[0].shape == (1, 3, 4, 4)


def test_a_fixed_batch_is_padded_and_masked(photos):
    save(CONFIGS["detr"])
    wanted, shape = reference(photos), [2, 3, "h", "w"]
    (feed,) = samples("photos", shape, "float", NodeArg("pixel_mask", "tensor(int64)", [2, "h", "w"]))
    np.testing.assert_array_equal(feed["x"], wanted["pixel_values"])
    np.testing.assert_array_equal(feed["pixel_mask"], wanted["pixel_mask"], strict=True)
    (feed,) = samples("photos", shape, "float", NodeArg("pixel_mask", "tensor(int64)", [2, 4, 4]))
    assert feed["pixel_mask"].tolist() == [[[1] * 4] * 3 + [[0] * 4], [[1, 1, 1, 0]] * 4]
    (feed,) = samples("photos", [2, 3, 8, 6], "float", NodeArg("pixel_mask", "tensor(int64)", [2, 8, 6]))
    assert (feed["x"].shape, feed["pixel_mask"].tolist()) == ((2, 3, 8, 6), np.ones((2, 8, 6)).tolist())
    save(CONFIGS["glpn"])
    with pytest.raises(ValueError, match=r"0\.png.*different sizes: pass --image-size"):
        pixels("photos", shape)


@pytest.mark.parametrize("name", ["vit", "resnet", "clip", "mobilevit, rgb", "glpn", "dpt, padded", "detr"])
def test_options_and_fixed_sizes_override_the_file(name):
    options = {"mean": [0.1, 0.2, 0.3], "std": [0.5]}
    wanted = pixels("photos", image_size=(10, 20), **options)
    save(CONFIGS[name])
    np.testing.assert_array_equal(pixels("photos", image_size=(10, 20), **options), wanted)
    np.testing.assert_array_equal(pixels("photos", ["n", 3, 10, 20], **options), wanted)
    assert "cropped to 10 x 20, in place of" in samples("photos", ["n", 3, 10, 20]).notes[0]


def test_a_size_that_agrees_with_the_processor_keeps_its_crop():
    save(CONFIGS["resnet"])
    for agreeing in (pixels("photos", [1, 3, 32, 32]), pixels("photos", image_size=(32, 32))):
        np.testing.assert_array_equal(agreeing, pixels("photos"))


def test_one_option_leaves_the_rest_of_the_file():
    save(named("ViT", size=1))
    np.testing.assert_allclose(pixels("orange.png", mean=[0])[0].ravel(), [2, 0.8, 0], atol=1e-6)
    save(named("MobileViT", size=1, crop_size=1))
    np.testing.assert_allclose(pixels("orange.png", mean=[1, 0.4, 0.5])[0].ravel(), [-0.5, 0, 0], atol=1e-6)


def test_bytes_channels_last_and_grey(photos):
    save(named("ViT", size=sides(6, 5), resample=2, **IMAGENET))
    wanted = [[np.asarray(image.resize((5, 6), Image.Resampling.BILINEAR))] for image in photos]
    np.testing.assert_array_equal(pixels("photos", ["n", "h", "w", 3], "uint8"), np.uint8(wanted), strict=True)
    with pytest.raises(ValueError, match=r"takes grey images, but preprocessor_config\.json has a mean for colour"):
        pixels("orange.png", ["n", 1, "h", "w"])
    save(named("ViT", size=2, image_mean=[0.2], image_std=[0.5]))
    grey = round(0.299 * ORANGE[0] + 0.587 * ORANGE[1]) / 255
    np.testing.assert_allclose(pixels("orange.png", ["n", 1, 2, 2])[0], np.full((1, 1, 2, 2), (grey - 0.2) / 0.5), 1e-6)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (named("Homemade"), "'HomemadeImageProcessor' .*has no such image processor"),
        ({"image_processor_type": "AutoModel"}, "has no such image processor"),
        (old("Whisper"), "has no such image processor"),
        (named("ViT", auto_map={"AutoImageProcessor": "own.Processor"}), "code of its own"),
        (named("LlavaNext"), "tiles or patches"),
        (named("ViT", do_flip_channel_order=True), "'do_flip_channel_order', which is not followed for ViT"),
        (named("ViT", crop_pct=0.9), "'crop_pct', which is not followed"),
        (named("MobileViT", do_normalize=True), "'do_normalize', which is not followed"),
        (named("GLPN", do_center_crop=True, crop_size=8), "'do_center_crop', which is not followed"),
        (named("ConvNext", size=8, do_pad=True, pad_size=sides(9, 9)), "pad.*, which is not followed"),
        (named("ViT", resample="bicubic"), "'resample' to 'bicubic', which is not a number"),
        (named("ViT", resample=77), "cannot be followed"),
        (named("ViT", size={"side": 8}), "cannot be followed"),
        (named("ViT", size=sides(10**6, 8)), "beyond the limit of 8192"),
        (named("ViT", size=0), "not positive"),
        (named("ViT", image_std=[0.5, 0, 0.5]), "not positive"),
        (named("ViT", image_mean=float("nan")), "'image_mean' to 'nan'"),
        (named("ViT", rescale_factor=0), "white brighter than black"),
        (named("ConvNext", size=32, crop_pct=1e-9), "below the limit"),
    ],
)
def test_what_is_not_followed_is_refused(config, message):
    save(config)
    with pytest.raises(ValueError, match=rf"preprocessor_config\.json .*{message}.*save them as arrays"):
        samples("orange.png")


def test_all_three_options_stand_in_for_a_file_that_is_refused():
    save(named("Homemade"))
    found = samples("orange.png", image_size=(1, 1), mean=[0], std=[0.2])
    np.testing.assert_allclose(next(iter(found))["x"].ravel(), [5, 2, 0])
    assert "HomemadeImageProcessor" in found.notes[1]


def test_an_image_that_would_grow_beyond_the_limit_is_refused():
    save(named("CLIP"))
    Image.new("RGB", (50_000, 1)).save("thin.png")
    with pytest.raises(ValueError, match=r"thin\.png.*too long and thin"):
        pixels("thin.png")


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert pixels("orange.png")[0].shape == (1, 3, 224, 224)
    save(named("ViT"))
    with pytest.raises(ValueError, match="`images` extra: pip install transformers"):
        pixels("orange.png")


def test_the_command_needs_no_torch_and_prints_only_its_note():
    save(CONFIGS["segformer"])
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    script = "import sys; sys.modules['torch'] = None; from exact8.cli import main; main()"
    line = [sys.executable, "-c", script, "explain", "m.onnx", "photos", "--threads", "1", "--json"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["inputs"] == {"x": [1, 3, 32, 32]}
    assert result.stderr.splitlines() == samples("photos").notes
