"""What the targets share in writing scalar functions. Narrow floats are held as rounded fp32."""

from types import ModuleType

from mlc.dialects import core, kernel
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of

ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXACT = ("cast", "where", "neg", "abs", "maximum", "minimum")
"""These give one of their operands, perhaps with another sign."""


def needs_rounding(op: Op) -> bool:
    """Whether a result that is computed in fp32 must be rounded to its narrow type in registers."""
    dtype = op.type.dtype
    if not dtype.is_narrow:
        return False
    if all(isinstance(use.operation, kernel.Store) for use in op.result.uses):
        return False  # A store rounds by itself.
    if isinstance(op, core.MapOp) and op.function in _EXACT:
        values = op.operands[1:] if op.function == "where" else op.operands
        return any(type_of(x).dtype is not dtype for x in values)
    return True


def spelled(op: core.MapOp, operands: list[str], language: ModuleType) -> str:
    """The op on operands in registers, before rounding, by a target's `cast` and `call`."""

    def convert(value: str, source: DType, result: DType) -> str:
        if source.widened is result.widened:
            return value
        if source.is_float and result in (DType.u8, DType.i8, DType.i16):
            value = language.cast(value, DType.i64)  # As in PyTorch, a value out of range wraps.
        return language.cast(value, result.widened)

    dtypes, result = [type_of(operand).dtype for operand in op.operands], op.type.dtype
    if op.function == "cast":
        return convert(operands[0], dtypes[0], result)
    compute = op.compute_type
    converted = [convert(value, dtype, compute) for value, dtype in zip(operands, dtypes)]
    if op.function == "where":
        converted[0] = operands[0]  # The condition stays a boolean.
    value = language.call(op.function, converted, compute, result)
    is_narrowed = result.is_float and compute is not result.widened
    return convert(f"({value})", compute, result) if is_narrowed else value
