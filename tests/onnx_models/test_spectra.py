"""Fourier transforms against NumPy's in float64, and windows and mel filters against ONNX Runtime's."""

import numpy as np
import onnx
import pytest
from text_models import Model, floats

from exact8 import InferenceSession, ModelError
from exact8.graph.tracing.circle import cosine_and_sine

# One product, stages, a prime, a prime after a stage, and three stages.
LENGTHS = [1, 2, 15, 64, 130, 400, 131, 2 * 211, 8192]


def as_complex(x):
    return x[..., 0].astype(np.float64) + (1j * x[..., 1].astype(np.float64) if x.shape[-1] == 2 else 0)


def assert_close(actual, expected, dtype=np.float32):
    assert (actual.dtype, actual.shape[:-1]) == (dtype, expected.shape)
    np.testing.assert_allclose(as_complex(actual), expected, 0, 16 * np.finfo(dtype).eps * np.abs(expected).max())


def frames_of(x, length, step):
    return np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]


def test_the_circle_is_accurate_and_exact_at_quarter_turns():
    steps = np.arange(-1000, 1001)
    cosine, sine = cosine_and_sine(steps, 1000)
    np.testing.assert_allclose(cosine + 1j * sine, np.exp(2j * np.pi * steps / 1000), 0, 2e-15)
    assert cosine[:1000:250].tobytes() == np.array([1.0, 0, -1, 0]).tobytes()
    assert sine[:1000:250].tobytes() == np.array([0.0, 1, 0, -1]).tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", LENGTHS)
def test_every_kind_of_dft(length, dtype):
    rng = np.random.default_rng(length)
    x, z = (rng.standard_normal((3, length, width), dtype) for width in (1, 2))
    nodes = """a = DFT(z) b = DFT<inverse = 1>(z) c = DFT<onesided = 1>(x) d = DFT(x)
        e = DFT<onesided = 1, inverse = 1>(z, n)"""
    results = Model(nodes, "x z", "a b c d e", x=x, z=z, n=length).ours()
    real, both = x[..., 0].astype(np.float64), as_complex(z)
    expected = np.fft.fft(both), np.fft.ifft(both), np.fft.rfft(real), np.fft.fft(real), np.fft.irfft(both, length)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, dtype)
    real_bins = results[2][:, [0, 0 if length % 2 else -1], 1]
    assert real_bins.tobytes() == bytes(real_bins.nbytes)


@pytest.mark.parametrize("length", [4, 9, 200])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_axes_and_lengths(axis, length):
    z = floats(np.random.default_rng(0), 5, 6, 7, 2)
    expected = np.fft.fft(as_complex(z), length, axis % 4)
    assert_close(Model("y = DFT(x, n, axis)", x=z, n=length, axis=axis).ours()[0], expected)
    assert_close(Model(f"y = DFT<axis = {axis}>(x, n)", "", opset=17, x=z, n=length).ours()[0], expected)


def test_the_default_axis_follows_the_opset():
    z = floats(np.random.default_rng(0), 2, 6, 7, 2)
    for opset, axis in ((17, 1), (20, 2)):
        assert_close(Model("y = DFT(x)", opset=opset, x=z).ours()[0], np.fft.fft(as_complex(z), axis=axis))


def test_a_long_prime_length():
    x = floats(np.random.default_rng(0), 1, 100_003, 1)
    assert_close(Model("y = DFT(x)", x=x).ours()[0], np.fft.fft(as_complex(x)))


@pytest.mark.parametrize(
    ("length", "step", "width", "onesided"),
    [(20, 5, 1, 1), (7, 9, 2, 0), (16, 1, 1, 0), (400, 160, 1, 1), (1024, 256, 1, 1)],
)
def test_stft_at_any_batch_and_signal_length(length, step, width, onesided):
    rng = np.random.default_rng(length)
    nodes = f"y = STFT<onesided = {onesided}>(x, step, w) z = STFT<onesided = {onesided}>(x, step, , n)"
    window, bins = floats(rng, length), length // 2 + 1 if onesided else length
    model = Model(nodes, "x", "y z", x=floats(rng, 2, 3 * length, width), step=step, w=window, n=length)
    for ours, theirs in zip(model.ours(), model.theirs(), strict=True) if width == 1 else ():
        np.testing.assert_allclose(ours, theirs, 0, 1e-3 * np.abs(theirs).max())
    for batch, samples in ((1, length), (3, 5 * length + 3)):
        x = floats(rng, batch, samples, width)
        for result, taper in zip(model.ours(x=x), (window, 1), strict=True):
            assert_close(result, np.fft.fft(frames_of(x, length, step) * taper)[..., :bins])
            if onesided:  # An exported atan2 takes the sign of bin 0's imaginary part for the side of the cut.
                np.testing.assert_array_equal(result[:, :, 0, 1], result[:, :, 0, 0] * np.float32(-(2.0**-64)))
                assert not result[:, :, -1, 1].any()
    assert model.ours(x=x[:0])[0].shape == (0, *result.shape[1:])
    assert not any("numpy" in step for step in model.steps())


def test_stft_pins_no_size_and_gives_the_bits_of_fixed_sizes():
    x, results = floats(np.random.default_rng(0), 2, 3000, 1), []
    for sizes in ("batch, samples", "2, 3000"):
        text = f"""<ir_version: 9, opset_import: ["": 17]>
        main (float[{sizes}, 1] x) => (y, z) <int64 step = {{50}}, int64 short = {{20}}, int64 long = {{1000}}> {{
            w = HannWindow(short) y = STFT(x, step, w) z = STFT(x, step, , long)
        }}"""
        session = InferenceSession(onnx.parser.parse_model(text))
        results.append([y.tobytes() for y in session.run(None, {"x": x})])
        assert not any(step.remarks for step in session.explain({"x": x}))
    assert results[0] == results[1]


def test_the_same_bits_on_every_back_end(isa, monkeypatch):
    def run():
        x = floats(np.random.default_rng(0), 2, 134, 1)
        return [y.tobytes() for y in Model("y = DFT(x) z = STFT(x, n, , n)", "x", "y z", x=x, n=20).ours()]

    ours = run()
    monkeypatch.setenv("EXACT8_ISA", "portable")
    assert ours == run()


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op, periodic):
    for size in (2, 9, 400):
        model = Model(f"y = {op}<periodic = {periodic}>(x)", x=size)
        (window,) = model.ours()
        np.testing.assert_allclose(window, model.theirs()[0], 0, 1e-6, strict=True)
        np.testing.assert_array_equal(window[periodic:], window[periodic:][::-1])
    assert model.ours(x=np.array(0))[0].shape == (0,)


@pytest.mark.parametrize(
    "numbers", [(80, 400, 16000, 0.0, 8000.0), (128, 2048, 44100, 20.0, 11025.0), (40, 63, 8000, 125.0, 3800.0)]
)
def test_mel_filters(numbers):
    model = Model("y = MelWeightMatrix(a, b, c, d, e)", "a", **dict(zip("abcde", numbers, strict=True)))
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], 1e-6, strict=True)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = STFT(x, zero, , four)", "frame_step is 0"),
        ("y = STFT(x, four, , huge)", "shorter than a frame"),
        ("y = STFT(x, four, w, four)", "its window has 3 elements"),
        ("y = DFT(x, zero)", "its length is 0"),
        ("y = DFT(x, huge)", "too large"),
        ("y = DFT(x, , minus)", "its axis is the last"),
        ("y = DFT(w)", "must end in an axis of 1"),
        ("y = DFT<onesided = 1, inverse = 1>(x)", "a complex spectrum"),
        ("y = HannWindow(minus)", "would have the shape"),
        ("y = HannWindow(huge)", "too large"),
        ("y = MelWeightMatrix(four, four, four, f, f)", "its edges"),
    ],
)
def test_bad_nodes_are_refused(nodes, message):
    x, w = np.zeros((1, 8, 1), np.float32), np.zeros(3, np.float32)
    with pytest.raises(ModelError, match=message):
        Model(nodes, x=x, w=w, zero=0, four=4, minus=-1, huge=2**60, f=9.0).ours()
