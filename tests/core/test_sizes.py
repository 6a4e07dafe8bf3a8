"""Open sizes against Python's integers: wherever a scope's guards hold, every answer that it gave is right."""

import itertools
import operator
import random

import pytest

from exact8 import sizes
from exact8.sizes import SizeFunction, SizeScope

RANGES = range(7), range(7), range(-3, 4)
NUMBERS = (-3, -1, 0, 1, 1, 2, 2, 3, 4, 7)
OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv] * 2,
    operator.mod, sizes.minimum, sizes.maximum, sizes.one_if_at_least, min, max,
    lambda a, b: -(-a // b), lambda a, _: abs(a), lambda a, b: sizes.derived(operator.xor, a, b),
]  # fmt: skip
DECISIONS = [operator.eq, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
DECISIONS += [lambda a, _: bool(a), lambda a, b: int(a) if a == b else 0]


def random_program(rng):
    """Each step is a function of two earlier values. The symbols come first, then the numbers."""
    steps = []
    for index in range(rng.randint(3, 14)):
        places = [*range(len(RANGES))] * 3 + [*range(len(RANGES) + len(NUMBERS) + index)]
        places += places[len(places) - index :] * 2
        steps.append((rng.choice(DECISIONS if rng.random() < 0.25 else OPERATIONS), *rng.choices(places, k=2)))
    return steps


def interpret(steps, symbols):
    values = [*symbols, *NUMBERS]
    for function, a, b in steps:
        try:
            result = function(values[a], values[b])
        except ZeroDivisionError:
            result = 99
        values.append(int(result) if isinstance(result, bool) else result)
    return values


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed):
    rng, served, refused = random.Random(seed), 0, 0
    for _ in range(100):
        steps, example, scope = random_program(rng), [rng.choice(each) for each in RANGES], SizeScope()
        values = interpret(steps, [scope.symbol(n, each[0], each[-1]) for n, each in zip(example, RANGES, strict=True)])
        guards, pairs = len(scope.guards), [rng.choices(range(len(values)), k=2) for _ in range(30)]
        bounds = [scope.bounds(value) for value in values]
        equal = [(a, b) for a, b in pairs if sizes.same(values[a], values[b])]
        ordered = [(a, b) for a, b in pairs if sizes.surely_at_least(values[a], values[b])]
        quotients = {(a, b): q for a, b in pairs if (q := sizes.quotient(values[a], values[b])) is not None}
        assert len(scope.guards) == guards

        evaluate = SizeFunction(scope, [*values, *quotients.values()]).evaluate
        assert evaluate(*example)[: len(values)] == list(map(sizes.example_of, values))
        for symbols in itertools.product(*RANGES):
            if (results := evaluate(*symbols)) is None:
                refused += 1
                continue
            served, expected = served + 1, interpret(steps, symbols)
            assert results[: len(values)] == expected
            assert all(low <= value <= high for value, (low, high) in zip(expected, bounds, strict=True))
            assert all(expected[a] == expected[b] for a, b in equal)
            assert all(expected[a] >= expected[b] for a, b in ordered)
            whole = zip(quotients, results[len(values) :], strict=True)
            assert all(expected[a] == expected[b] * quotient for (a, b), quotient in whole)
    assert min(served, refused) > 5000


def test_what_is_certain_leaves_no_guard():
    scope = SizeScope()
    a, b = scope.symbol(5, 0, 100), scope.symbol(3, 1, 100)
    assert a * b // b == a
    assert (a + 3) // 4 == -(-a // 4)
    assert a + b > 0
    assert 2 * a != 7
    assert (scope.guards, scope.pinned_by) == ([], [])


def test_a_plain_number_pins_and_names_the_subject():
    scope = SizeScope()
    size, scope.subject = scope.symbol(5, 0, 100), "culprit"
    assert list(range(size)) == [0, 1, 2, 3, 4]
    evaluate = SizeFunction(scope, [size + 1]).evaluate
    assert (evaluate(5), evaluate(6), scope.pinned_by) == ([6], None, ["culprit"])


def test_a_sum_may_have_thousands_of_terms():
    scope = SizeScope()
    total = sum(scope.symbol(3, 0, 100) for _ in range(3200))
    assert SizeFunction(scope, [2 * total + 1]).evaluate(*range(3200)) == [3200 * 3199 + 1]
