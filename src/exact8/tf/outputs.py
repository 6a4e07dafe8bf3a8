"""What the operators return, under TensorFlow's names."""

from typing import NamedTuple

from exact8.numerics import Array


class MatMulOutputs(NamedTuple):
    out: Array
    min_out: Array
    max_out: Array


class WindowOutputs(NamedTuple):
    output: Array
    min_output: Array
    max_output: Array


class ArithmeticOutputs(NamedTuple):
    z: Array
    min_z: Array
    max_z: Array


class BiasAddOutputs(NamedTuple):
    output: Array
    min_out: Array
    max_out: Array


class ActivationOutputs(NamedTuple):
    activations: Array
    min_activations: Array
    max_activations: Array


class CodeOutputs(NamedTuple):
    output: Array
    output_min: Array
    output_max: Array


class RangeOutputs(NamedTuple):
    output_min: Array
    output_max: Array
