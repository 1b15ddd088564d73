"""Functions that emitted Triton kernels call, where Triton's own mean something else."""

# Triton reads annotations as types of its own, and branches on dtypes while it compiles.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: basic, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportOptionalOperand=false

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc


@triton.jit
def wait_for_previous_kernel():
    gdc.gdc_launch_dependents()
    gdc.gdc_wait()


@triton.jit
def checked(wanted, index, size):
    """Whether an access that is `wanted` may go ahead. An index out of range is an error."""
    inside = (index >= 0) & (index < size)
    tl.device_assert(inside | (wanted == 0), "index out of range")
    return inside & wanted


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _numbers(x):
    if x.dtype == tl.int1:
        return x.to(tl.int32)
    else:
        return x


@triton.jit
def row_sum(x):
    return tl.sum(_numbers(x), 1, keep_dims=True).to(x.dtype)


@triton.jit
def row_prod(x):
    return tl.reduce(_numbers(x), 1, _multiply, keep_dims=True).to(x.dtype)


@triton.jit
def row_max(x):
    return tl.reduce(_numbers(x), 1, maximum, keep_dims=True).to(x.dtype)


@triton.jit
def row_min(x):
    return tl.reduce(_numbers(x), 1, minimum, keep_dims=True).to(x.dtype)


@triton.jit
def div(a, b):
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def sqrt(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return libdevice.sqrt(x)


@triton.jit
def fmod(a, b):
    if (a + b).dtype.is_floating():
        return libdevice.fmod(a, b)
    else:  # Elements past the end of a tensor hold 0, so dividing by 0 must be harmless.
        return a % (b + (b == 0)).to((a + b).dtype)


@triton.jit
def remainder(a, b):
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_divide(a, b):
    rest = fmod(a, b)
    one_less = ((rest != 0) & ((rest < 0) != (b < 0))).to(rest.dtype)
    if rest.dtype.is_floating():
        quotient = div(a - rest, b) - one_less
        whole = libdevice.floor(quotient)
        whole += (quotient - whole > 0.5).to(rest.dtype)
        whole = tl.where(quotient == 0, libdevice.copysign(quotient, div(a, b)), whole)
        return tl.where(b == 0, div(a, b), whole)
    else:
        return a // (b + (b == 0)).to(rest.dtype) - one_less


@triton.jit
def pow(base, exponent):
    if base.dtype.is_floating():
        return libdevice.pow(base, exponent)
    else:
        base, exponent = tl.broadcast(base, exponent)
        # Only 1 and -1 have a negative power that is not 0.
        result = ((exponent >= 0) | (tl.abs(base) == 1)).to(base.dtype)
        rest = tl.abs(exponent)
        for _ in range(base.dtype.primitive_bitwidth):
            result = tl.where((rest & 1) != 0, result * base, result)
            base, rest = base * base, rest >> 1
        return result


@triton.jit
def sigmoid(x):
    return 1 / (1 + libdevice.exp(-x))


@triton.jit
def gelu(x):
    return x * 0.5 * (1 + libdevice.erf(x * 0.70710678118654752440))


@triton.jit
def softmax_step(scores, top, total):
    """One block of an online softmax: its weights, the factor for earlier ones, the new state."""
    peak = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(peak == float("-inf"), 0.0, peak)
    weights = tl.exp2((scores - shift) * 1.4426950408889634)
    shrink = tl.exp2((top - shift) * 1.4426950408889634)
    return weights, shrink, peak, total * shrink + tl.sum(weights, 1, keep_dims=True)
