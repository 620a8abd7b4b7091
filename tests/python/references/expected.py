"""What an output may be: the exact value, rounded once, give or take the error of working in f32."""

import torch

# The error allowed to an f32 sum, as a share of the sum of its terms' magnitudes: eight units in the last place.
F32_ERROR = 2.0**-20


def check_form(actual, shape, dtype):
    assert (actual.shape, actual.dtype) == (shape, dtype)
    assert actual.is_contiguous()


def require(holds, describe):
    """Asserts a boolean tensor, describing its first false element."""
    if not holds.all():
        at = tuple((~holds).nonzero()[0].tolist())
        raise AssertionError(f"{(~holds).sum()} of {holds.numel()} are wrong; at {at}: {describe(at)}")


class Near:
    """A float64 `value`, and the `slack` that f32 arithmetic may add before it is rounded to `dtype`."""

    def __init__(self, value, slack, dtype):
        self.value, self.slack, self.dtype = value, slack, dtype

    @classmethod
    def filled(cls, shape, dtype, value=0.0):
        return cls(torch.full(shape, value, dtype=torch.float64), torch.zeros(shape, dtype=torch.float64), dtype)

    def __setitem__(self, index, value_and_slack):
        self.value[index], self.slack[index] = value_and_slack

    def map(self, rearrange):
        """A view stays a view, so that writing to it fills this one."""
        return Near(rearrange(self.value), rearrange(self.slack), self.dtype)

    def check(self, actual):
        check_form(actual, self.value.shape, self.dtype)
        info, actual = torch.finfo(self.dtype), actual.detach().double()
        allowed = self.slack + info.eps / 2 * (self.value.abs() + self.slack + info.smallest_normal)
        close = ((actual - self.value).abs() <= allowed) & self.value.isfinite()
        same = (actual == self.value.to(self.dtype)) | (actual.isnan() & self.value.isnan())
        require(close | same, lambda at: f"{actual[at]} is not within {allowed[at]:.3g} of {self.value[at]}")


class Between:
    """An integer output that a near tie may tip either way."""

    def __init__(self, low, high):
        self.low, self.high = low, high

    def check(self, actual):
        check_form(actual, self.low.shape, self.low.dtype)
        inside = (self.low <= actual) & (actual <= self.high)
        require(inside, lambda at: f"{actual[at]} is not from {self.low[at]} to {self.high[at]}")


class Exactly:
    def __init__(self, value):
        self.value = value

    def check(self, actual):
        """The same bits, except that one NaN is as good as another."""
        check_form(actual, self.value.shape, self.value.dtype)
        same = actual == self.value
        if actual.is_floating_point():
            same = (same & (actual.signbit() == self.value.signbit())) | (actual.isnan() & self.value.isnan())
        require(same, lambda at: f"{actual[at]} is not {self.value[at]}")
