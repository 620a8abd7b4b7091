"""One call of an operator, which can be varied, run and checked."""

import ctypes
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import mie_ops  # noqa: F401
from references import REFERENCES
from references.expected import Exactly
from support.fields import C_NAMES

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "f16", "f32"])

_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextmanager
def dirty_memory(byte=0x7F):
    """Has glibc fill new allocations, so that an unwritten output shows. 0x7F is huge or NaN in every dtype."""
    _mallopt(_M_PERTURB, byte ^ 0xFF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def noting(what):
    """Says which turn of a loop failed."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"{what}: {error}") from error


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def assert_same_bits(actual, expected):
    for at, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        with noting(f"output {at}"):
            Exactly(wanted).check(got.contiguous())


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def column(values, rank, dtype=torch.float32):
    """Tokens of one head of size 1: `[T, 1, 1]` at rank 3 and `[1, S, 1, 1]` at rank 4."""
    return torch.tensor(values, dtype=dtype).view(*[1] * (rank - 3), -1, 1, 1)


class Call:
    """`sequence(outputs, item)` picks out one sequence's results. Arguments can be read as attributes."""

    def __init__(self, name, sequence=None, /, **arguments):
        self.name, self.sequence, self.arguments = name, sequence, arguments
        self.op = getattr(torch.ops.mie_ops, name).default

    def __getattr__(self, argument):
        try:
            return self.arguments[argument]
        except KeyError:
            raise AttributeError(argument) from None

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    @property
    def written(self):
        names = [x.name for x in self.op._schema.arguments if x.alias_info and x.alias_info.is_write]
        return {name: self.arguments[name] for name in names if self.arguments.get(name) is not None}

    def but(self, /, **changes):
        return Call(self.name, self.sequence, **self.arguments | changes)

    def map(self, change, only=lambda tensor: True):
        return self.but(**{name: change(tensor) for name, tensor in self.tensors.items() if only(tensor)})

    def without_nan(self):
        return self.map(lambda x: x.float().nan_to_num(0.5).to(x.dtype), torch.is_floating_point)

    def tracked(self):
        return self.map(lambda x: x.detach().requires_grad_(), torch.is_floating_point)

    def poke(self, argument, index, value):
        """The call with some elements of one tensor replaced."""
        tensor = self.arguments[argument].clone()
        tensor[index] = value
        return self.but(**{argument: tensor})

    def with_defaults(self):
        return {argument.name: argument.default_value for argument in self.op._schema.arguments} | self.arguments

    def positional(self):
        """As `(args, kwargs)`, with only the keyword-only arguments in the second."""
        values, schema = self.with_defaults(), self.op._schema.arguments
        kwargs = {argument.name: values.pop(argument.name) for argument in schema if argument.kwarg_only}
        return tuple(values.values()), kwargs

    def run(self):
        """Gives the outputs, and then what was written to copies of the written arguments."""
        call = self.but(**{name: x.new_empty_strided(x.shape, x.stride()).copy_(x) for name, x in self.written.items()})
        with dirty_memory():
            return call.results(self.op(**call.arguments))

    def results(self, result):
        written = (x.view(torch.uint8) if x.element_size() == 1 else x for x in self.written.values())
        # Some operators also return what they write.
        new = [x for x in as_tuple(() if result is None else result) if all(x is not y for y in self.written.values())]
        return *new, *(x.contiguous() for x in written)

    def expected(self):
        return REFERENCES[self.name](SimpleNamespace(**self.with_defaults()))

    def check(self, outputs=None):
        """Compares the outputs, by default those of running it, with the float64 reference, and returns them."""
        outputs = self.run() if outputs is None else outputs
        for at, (expected, actual) in enumerate(zip(self.expected(), outputs, strict=True)):
            with noting(f"output {at} of {self.name}"):
                expected.check(actual)
        return outputs

    def refused(self, *phrases):
        """Asserts an error that starts with the operator's name and has all the phrases. Nothing is written."""
        before = [x.clone() for x in self.results(None)]
        with pytest.raises(RuntimeError, match=f"^{re.escape(self.name)}: ") as caught:
            self.op(**self.arguments)
        for phrase in phrases:
            assert C_NAMES.get(phrase, phrase) in str(caught.value)
        assert_same_bits(self.results(None), before)
