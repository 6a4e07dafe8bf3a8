"""An error names the node that is at fault, once."""

import numpy as np
import pytest
from text_models import Model

from exact8 import ModelError

TENSORS = {"x": np.ones((2, 3), np.float32), "zero": 0, "one": 1, "nine": [9], "real": 0.5}


@pytest.mark.parametrize(
    ("nodes", "live"),
    [
        ("[bad] y = Range(zero, one, zero)", "x"),
        ("[bad] y = Range(zero, one, zero)", "zero one"),
        ("[bad] y = Range(x, real, real)", "x"),
        ("n = Size(x)  [bad] y = Range(zero, n, zero)", "x"),
        ("s = Shape(x)  [bad] y, i = TopK(s, nine)", "x"),
        ("s = Shape(x)  [bad] y = ScatterElements(s, nine, nine)", "x"),
        ("[bad] g = Gather(nine, one)  y = Range(zero, g, one)", "nine one"),
    ],
)
def test_named_once(nodes, live):
    with pytest.raises(ModelError) as caught:
        Model(nodes, live, **TENSORS).ours()
    assert str(caught.value).count("node '") == str(caught.value).count("node 'bad'") == 1
