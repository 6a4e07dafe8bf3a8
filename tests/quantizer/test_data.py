"""Arrays, images and text, as people have them."""

import codecs

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from exact8.graph.ports import NodeArg
from exact8.quantizer.data import Preparation, open_samples

ROWS = np.arange(30, dtype=np.float32).reshape(5, 6)
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
COLOUR = np.stack([GREY] * 3, -1)
PIXELS = NodeArg("x", "tensor(uint8)", ["n", 4, 6, 3])
TOKENS = [NodeArg(name, "tensor(int64)", ["n", "length"]) for name in ("input_ids", "attention_mask")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "café": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer.save("tokenizer.json")
    return tmp_path


def floats(*shape):
    return NodeArg("x", "tensor(float)", list(shape))


def read(path, *ports, **options):
    samples = open_samples([str(path)], ports, Preparation(**options))
    first, again = ([{name: array.tolist() for name, array in feed.items()} for feed in samples] for _ in range(2))
    assert (first, len(first)) == (again, len(samples))
    return first


@pytest.mark.parametrize("array", [ROWS, ROWS.astype(">f8"), np.asfortranarray(ROWS), ROWS[:, None]])
def test_arrays_are_split_into_samples(array):
    np.save("x.npy", array)
    np.savez_compressed("x.npz", array)
    assert read("x.npy", floats("n", 6)) == read("x.npz", floats("n", 6)) == [{"x": [row]} for row in ROWS.tolist()]


def test_fixed_batches_single_samples_and_limits():
    np.save("x.npy", ROWS)
    assert read("x.npy", floats(3, 6)) == [{"x": ROWS[rows].tolist()} for rows in ([0, 1, 2], [3, 4, 3])]
    assert read("x.npy", floats(1, 5, 6)) == [{"x": [ROWS.tolist()]}]
    assert [feed["x"][0, 0] for feed in open_samples(["x.npy"], [floats(1, 6)], Preparation()).at_most(2)] == [0, 12]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.ones((0, 3), int), "is empty"),
        (np.ones((2, 3)), "must have dtype int64"),
        (np.ones((3, 3), int), "same number of samples"),
        (np.ones((2, 1, 1, 3), int), "holds no samples of shape"),
        (np.full((2, 3), 2**63, np.uint64), "do not fit int64"),
    ],
)
def test_bad_arrays(ids, message):
    np.savez("x.npz", input_ids=ids, attention_mask=np.ones((2, 3), bool))
    with pytest.raises(ValueError, match=message):
        read("x.npz", *TOKENS)


def test_every_kind_of_image_gives_the_same_pixels(folder):
    for mode, name in [("RGB", "a.PNG"), ("L", "b.bmp"), ("P", "c.gif"), ("CMYK", "d.TIF"), ("LA", "e.png")]:
        Image.fromarray(GREY).convert(mode).save(name)
    Image.fromarray(GREY.astype(np.uint16) * 257).save("f.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save("g.png", exif=exif)
    (folder / "._a.png").write_bytes(b"junk")
    assert read(folder, PIXELS) == [{"x": [COLOUR.tolist()]}] * 7
    assert "'tokenizer.json'" in open_samples([str(folder)], [PIXELS], Preparation()).notes[1]


def test_transparent_is_white_and_is_normalised(folder):
    Image.new("RGBA", (9, 9), (1, 2, 3, 0)).save("a.png")
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0.5, 1], "image_std": 0.25}')
    port, options = floats("n", 3, "h", "w"), {"image_size": (1, 2), "model": folder / "m.onnx"}
    assert read("a.png", port, **options) == [{"x": [[[[4, 4]], [[2, 2]], [[0, 0]]]]}]
    assert read("a.png", port, mean=[0.5], std=[0.5], **options) == [{"x": np.ones((1, 3, 1, 2)).tolist()}]


def test_bad_images(folder):
    with pytest.raises(ValueError, match="holds no images"):
        read(folder, PIXELS)
    Image.fromarray(COLOUR).save("a.bmp")
    with pytest.raises(ValueError, match="takes no image of 5 x 5"):
        read(folder, PIXELS, image_size=(5, 5))
    (folder / "a.bmp").write_bytes((folder / "a.bmp").read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"a\.bmp.*truncated"):
        read(folder, PIXELS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_text_is_the_same_however_it_was_saved(folder, encoding, end):
    (folder / "a.TXT").write_bytes(codecs.encode(f"a café a a{end}café{end}", encoding))
    feeds = read("a.TXT", *TOKENS, model=folder / "onnx" / "m.onnx", max_tokens=3)
    assert [feed["input_ids"] for feed in feeds] == [[[1, 2, 1]], [[2]]]


def test_text_is_padded_to_a_fixed_shape(folder):
    (folder / "a.txt").write_text("a a a a\na")
    ports = [NodeArg(port.name, port.type, [2, 3]) for port in TOKENS]
    assert read("a.txt", *ports, tokenizer=folder) == [{port.name: [[1, 1, 1], [1, 0, 0]] for port in ports}]


@pytest.mark.parametrize(("data", "message"), [(b"a\ncaf\xe9", "line 2"), (b" \n", "no text"), (b"a", "--tokenizer")])
def test_bad_text(folder, data, message):
    (folder / "a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read("a.txt", *TOKENS)
