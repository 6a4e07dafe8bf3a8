"""Arrays, images and text, as people have them."""

import codecs
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import small_decoders
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import exact8
from exact8.graph.ports import NodeArg
from exact8.quantizer.data import Preparation, open_samples
from exact8.quantizer.data.text import read_texts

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
    (tmp_path / "onnx").mkdir()
    for model in ("m.onnx", "onnx/m.onnx"):
        (tmp_path / model).touch()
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


def twelve_bit_tiff(path, values):
    """Pillow reads these, but does not write them."""
    data = int("".join(f"{value:012b}" for value in values.ravel()), 2).to_bytes(values.size * 3 // 2)
    tags = {256: values.shape[1], 257: len(values), 258: 12, 259: 1, 262: 1, 273: 8, 278: len(values), 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    Path(path).write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + bytes([len(tags), 0]) + entries + bytes(4)
    )


def deep_colour_png(path, values):
    """With 16 bits a channel, which Pillow does not write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_deep_images_are_scaled_by_their_range(folder):
    wide = GREY.astype(np.int32)
    Image.fromarray(wide).save("8-in-32.tif")
    Image.fromarray(np.float32(GREY)).save("8-in-float.tif")
    Image.fromarray(np.float32(GREY / 255)).save("0-to-1.tif")
    Image.fromarray(np.uint16(wide * 257)).save("16.tif")
    Image.fromarray(np.uint16((255 - wide) * 257)).save("inverted.tif", tiffinfo={262: 0})
    Image.fromarray(np.uint16(wide * 4)).save("stated-16.tif", tiffinfo={281: 1020})
    Image.fromarray(wide * 100).save("stated-32.tif", tiffinfo={281: 25500})
    twelve_bit_tiff("12.tif", wide * 4095 // 255)
    deep_colour_png("48.png", COLOUR.astype(int) * 257)
    for top in (510, 1020, 65535):
        Path(f"{top}.pgm").write_bytes(b"P5 6 4 %d\n" % top + (wide * top // 255).astype(">u2").tobytes())
    assert read(folder, PIXELS) == [{"x": [COLOUR.tolist()]}] * 12


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.tif", np.int32(GREY) * 16, "run from 0 to 3680, and it does not say which value is white"),
        ("a.tif", np.int32(GREY) - 1, "run from -1 to 229"),
        ("a.tif", np.float32(GREY) / 7, "run from 0 to 32.857"),
        ("a.tif", np.full((4, 6), np.nan, np.float32), "run from nan"),
        ("a.tif", np.uint16(GREY), "either black or holds 8-bit values"),
        ("a.png", np.uint16(GREY), "either black or holds 8-bit values"),
        ("a.png", np.uint16(COLOUR), "either black or holds 8-bit values"),
    ],
)
def test_an_unknown_range_is_refused(name, values, message):
    if values.ndim == 3:
        deep_colour_png(name, values)
    else:
        Image.fromarray(values).save(name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, PIXELS)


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


def test_texts_are_read_in_order():
    Path("a.txt").write_bytes(b"\xef\xbb\xbf one \r\n\r\ntwo")
    Path("b.txt").write_text("three", "utf-16")
    assert read_texts([Path("b.txt"), Path("a.txt")]) == ["three", "one", "two"]


def token_ids(text, files, shape=("n", "length"), **options):
    Path("a.txt").write_text(text, "utf-8")
    for name, entries in files.items():
        Path(f"{name}.json").write_text(json.dumps(entries, indent=1), "utf-8-sig", newline="\r\n")
    (feed,) = read("a.txt", NodeArg("input_ids", "tensor(int64)", list(shape)), model="onnx/m.onnx", **options)
    return feed["input_ids"]


@pytest.mark.parametrize(
    ("files", "options", "length"),
    [
        ({}, {}, 512),
        ({"tokenizer_config": {"model_max_length": 7}}, {}, 7),
        ({"tokenizer_config": {"model_max_length": 2048}}, {}, 600),
        ({"tokenizer_config": {"max_len": 7}}, {}, 7),
        ({"tokenizer_config": {"model_max_length": int(1e30)}}, {}, 512),
        ({"tokenizer_config": {"model_max_length": 1e30}}, {}, 512),
        ({"tokenizer_config": {"model_max_length": 7}}, {"max_tokens": 9}, 9),
        ({"tokenizer_config": {"model_max_length": 7}}, {"tokenizer": Path("tokenizer.json")}, 7),
        ({"tokenizer_config": {"model_max_length": 7}, "sentence_bert_config": {"max_seq_length": 5}}, {}, 5),
    ],
)
def test_the_length_limit(files, options, length):
    assert token_ids("a " * 600, files, **options) == [[1] * length]


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({"tokenizer_config": {"pad_token": "café"}}, [[1, 1, 2], [1, 2, 2]]),
        ({"tokenizer_config": {"pad_token": {"content": "café", "__type": "AddedToken"}}}, [[1, 1, 2], [1, 2, 2]]),
        (
            {"tokenizer_config": {"pad_token": None}, "special_tokens_map": {"pad_token": "café"}},
            [[1, 1, 2], [1, 2, 2]],
        ),
        ({"tokenizer_config": {"padding_side": "left"}}, [[1, 1, 2], [0, 0, 1]]),
        ({"tokenizer_config": {"truncation_side": "left"}}, [[1, 2, 2], [1, 0, 0]]),
        ({"tokenizer_config": {"model_max_length": 2}}, [[1, 1, 0], [1, 0, 0]]),
        ({"tokenizer_config": {"model_max_length": 512}}, [[1, 1, 2], [1, 0, 0]]),
    ],
)
def test_padding_and_cutting_follow_the_settings(files, rows):
    assert token_ids("a a café café\na", files, (2, 3)) == rows


def test_a_sentence_model_may_ask_for_lower_case():
    assert token_ids("A CAFÉ", {}) == [[0, 0]]
    assert token_ids("A CAFÉ", {"sentence_bert_config": {"do_lower_case": True}}) == [[1, 2]]


@pytest.mark.parametrize(
    "entries", [{"model_max_length": "512"}, {"model_max_length": 0}, {"padding_side": "both"}, {"pad_token": "<pad>"}]
)
def test_bad_tokenizer_settings(entries):
    with pytest.raises(ValueError, match=rf"tokenizer_config\.json sets {next(iter(entries))} to"):
        token_ids("a", {"tokenizer_config": entries}, (1, 3))


@pytest.mark.parametrize("name", ["optimum-float", "genai-int4"])
def test_text_runs_a_decoder(folder, command, name):
    model = exact8.LanguageModel(small_decoders.write(folder / "decoder", name))
    Path("a.txt").write_text("Some words")
    command("run decoder/model.onnx a.txt -o out.npz")
    wanted = model.new_context().feed(model.encode("Some words"))
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["logits"][0, -1], wanted, atol=0.02 * np.abs(wanted).max())


def test_the_shapes_of_an_empty_cache():
    Path("a.txt").write_text("a")
    Path("genai_config.json").write_text('{"model": {"decoder": {"head_size": 8}}}')
    shapes = {
        "past_key_values.0.key": (["batch", 3, "past", 4], (2, 3, 0, 4)),
        "past_key_values.0.value": (["batch", 3, "past_sequence_length", "kv_cache_dim"], (2, 3, 0, 8)),
        "past_key_values.1.key_value": ([None, None, 16], (2, 0, 16)),
        "past_2": ([2, "batch_size", 3, "past_seq_len", 4], (2, 2, 3, 0, 4)),
    }
    ports = [NodeArg(name, "tensor(float16)", shape) for name, (shape, _) in shapes.items()]
    ports += [NodeArg("input_ids", "tensor(int64)", [2, "n"]), NodeArg("use_cache_branch", "tensor(bool)", [1])]
    (feed,) = open_samples(["a.txt"], ports, Preparation("m.onnx"))
    assert [(feed[name].shape, feed[name].dtype) for name in shapes] == [(each, "f2") for _, each in shapes.values()]
    assert feed["use_cache_branch"].tolist() == [False]
    with pytest.raises(ValueError, match="an empty cache needs an open length"):
        read("a.txt", *TOKENS, NodeArg("past_key_values.0.key", "tensor(float)", [1, 3, 128, 4]), model="m.onnx")
