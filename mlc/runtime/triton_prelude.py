"""Functions that emitted Triton kernels call, where Triton's own mean something else."""

# Triton reads annotations as types of its own, and branches on dtypes while it compiles.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: basic, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportOptionalOperand=false, reportOptionalMemberAccess=false
# pyright: reportGeneralTypeIssues=false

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
def logaddexp(a, b):
    gap = tl.where(a == b, 0, tl.abs(a - b))  # Equal infinities have no gap.
    return maximum(a, b) + libdevice.log1p(libdevice.exp(-gap))


@triton.jit
def _add(a, b):
    return a + b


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
def row_logsumexp(x):
    return tl.reduce(x, 1, logaddexp, keep_dims=True)


@triton.jit
def running_logsumexp(x):
    return tl.associative_scan(x, 1, logaddexp)


@triton.jit
def running_sum(x):
    return tl.associative_scan(_numbers(x), 1, _add).to(x.dtype)


@triton.jit
def running_prod(x):
    return tl.associative_scan(_numbers(x), 1, _multiply).to(x.dtype)


@triton.jit
def running_max(x):
    return tl.associative_scan(_numbers(x), 1, maximum).to(x.dtype)


@triton.jit
def running_min(x):
    return tl.associative_scan(_numbers(x), 1, minimum).to(x.dtype)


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
def bitwise_left_shift(a, b):
    """As in PyTorch, a shift by a negative amount or by the whole width moves every bit out."""
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b & last) == b, a << (b & last), 0)


@triton.jit
def bitwise_right_shift(a, b):
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b & last) == b, a >> (b & last), a >> last >> 1)


@triton.jit
def philox(seed, counter):
    """Seven rounds of Philox-2x32."""
    first, second = (counter ^ seed).to(tl.uint32), ((counter ^ seed) >> 32).to(tl.uint32)
    key = tl.zeros_like(first)
    for _ in tl.static_range(7):
        product = first.to(tl.uint64) * 0xD256D193
        first, second = (product >> 32).to(tl.uint32) ^ second ^ key, product.to(tl.uint32)
        key += 0x9E3779B9
    return (second.to(tl.int64) << 32) | first.to(tl.int64)


@triton.jit
def sigmoid(x):
    return 1 / (1 + libdevice.exp(-x))


@triton.jit
def gelu(x):
    return x * 0.5 * (1 + libdevice.erf(x * 0.70710678118654752440))


@triton.jit
def gelu_for_halves(x):
    """With the polynomial that the CUDA target's `scalar.cuh` explains."""
    a = tl.abs(x)
    p = tl.fma(a, -1.4898567e-06, 5.57753871e-05)
    p = tl.fma(p, a, -0.000892270964)
    p = tl.fma(p, a, 0.00838394358)
    p = tl.fma(p, a, -0.053753322)
    p = tl.fma(p, a, -0.458632489)
    p = tl.fma(p, a, -1.15119512)
    tail = tl.exp2(tl.fma(p, a, -1.0))
    return x * tl.where(x > 0, 1 - tail, tail)


@triton.jit
def softmax_step(scores, top, total):
    """One block of an online softmax: its weights, the factor for earlier ones, the new state."""
    peak = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(peak == float("-inf"), 0.0, peak)
    weights = tl.exp2((scores - shift) * 1.4426950408889634)
    shrink = tl.exp2((top - shift) * 1.4426950408889634)
    return weights, shrink, peak, total * shrink + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def _pieces(x):
    """Three bf16 that add up to `x`. The first is cut off, so that it cannot overflow."""
    first = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    second = (x - first).to(tl.bfloat16)
    return first.to(tl.bfloat16), second, (x - first - second.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def dot_f32(a, b, total):
    """`total + a @ b` at fp32's accuracy, by the method of the CUDA target's `pieces.cuh`."""
    a0, a1, a2 = _pieces(a)
    b0, b1, b2 = _pieces(b)
    small = tl.dot(a0, b1, tl.dot(a1, b0, tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0)))))
    leading = tl.dot(a0, b0)
    return total + tl.where(small == small, leading + small, leading)
