"""GroupQueryAttention in a plain session, beside ONNX Runtime."""

import numpy as np
import pytest
from text_models import Model, floats

from exact8 import ModelError

HEADS, GROUPS, DEPTH = 6, 2, 32


def attention(lengths, tokens, held, attributes="", *, is_packed=False, rotated=0, **more):
    """`lengths` are the sequences' own, with this run's tokens. `held` is the room in the past."""
    rng, batch = np.random.default_rng(tokens), len(lengths)
    widths = {"q": HEADS + 2 * GROUPS} if is_packed else {"q": HEADS, "k": GROUPS, "v": GROUPS}
    live = {name: floats(rng, batch, tokens, heads * DEPTH) for name, heads in widths.items()}
    live |= {name: floats(rng, batch, GROUPS, held, DEPTH) for name in ("pk", "pv")}
    live |= {"last": np.int32(lengths) - 1, "total": np.int32(max(lengths))} | more
    turns = {name: floats(rng, 300, rotated // 2) * 0.7 for name in ("cos", "sin") if rotated}
    order = ["q", "k", "v", "pk", "pv", "last", "total", "cos", "sin", "positions", "bias"]
    names = ", ".join(name if name in live | turns else '""' for name in order)
    options = f"num_heads={HEADS}, kv_num_heads={GROUPS}, do_rotary={int(rotated > 0)}{attributes}"
    return Model(f"y, keys, values = ms.GroupQueryAttention<{options}>({names})", " ".join(live), "y keys values",
                 **live, **turns)  # fmt: skip


def assert_agrees_where_defined(model):
    """Padding gives anything."""
    pairs = list(zip(model.ours(), model.theirs(), strict=True))
    assert all(ours.shape == theirs.shape for ours, theirs in pairs)
    for sequence, length in enumerate(model.feeds["last"] + 1):
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours[sequence, ..., :length, :], theirs[sequence, ..., :length, :], atol=2e-5)
    assert all(np.isfinite(ours).all() for ours, _ in pairs)
    assert not any(step.endswith("numpy") for step in model.steps())


@pytest.mark.parametrize(
    ("lengths", "tokens", "held"),
    [([9], 9, 0), ([20, 3, 11], 20, 0), ([150], 1, 149), ([40, 7], 1, 39), ([30], 12, 18), ([8], 1, 64)],
    ids=["prompt", "padded prompts", "next token", "unequal pasts", "second prompt", "past with room"],
)
@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ("", {}),
        (", scale=0.3, softcap=2.0", {"is_packed": True, "rotated": DEPTH}),
        (", local_window_size=5, rotary_interleaved=1", {"rotated": DEPTH // 2}),
    ],
)
def test_it_agrees_with_onnx_runtime(lengths, tokens, held, attributes, options):
    assert_agrees_where_defined(attention(lengths, tokens, held, attributes, **options))


def test_positions_and_a_bias():
    bias, positions = floats(np.random.default_rng(0), 1, HEADS, 3, 10), np.int64([[200, 4, 77]])
    assert_agrees_where_defined(attention([10], 3, 7, rotated=DEPTH, positions=positions, bias=bias))


def test_a_long_prompt_is_one_fused_step():
    assert attention([2000], 2000, 0).steps().count("attention float") == 1


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"last": np.int32([-2])}, "seqlens_k must be from 0"),
        ({"last": np.int32([10])}, "seqlens_k must be from 0"),
        ({"last": np.int32([9, 9])}, "a number for each of 1 sequences"),
        ({"last": np.int32([99]), "total": np.array(100, np.int32)}, "a longer past"),
        ({"total": np.array(0, np.int32)}, "one positive number"),
        ({"pv": np.ones((1, GROUPS, 6, DEPTH), np.float32)}, "does not fit"),
        ({"positions": np.int64([[0, 300, 1]])}, "has no index 300"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(feeds, message):
    with pytest.raises(ModelError, match=message):
        attention([10], 3, 7, rotated=DEPTH, positions=np.int64([[7, 8, 9]])).ours(**feeds)
