"""The two primitives that stand for taps in a jaxpr, until `collect` replaces them.

`tap_p` logs its values. `tap_grad_p` returns its first value, and its transpose binds a `tap_p` of
the cotangent. Both have guards as their first operands, and then the values.

A guard is a flag from an enclosing `scan`, `cond` or `while_loop`. As a scalar it is true whenever
the tap runs, and only ties the tap to its place. Once `vmap` has given it axes, it says for which
elements of the batch (lanes) the tap really ran. The parameters are:

    tap: What to log; see `taps.py`.
    guards: The number of guards.
    lanes: The sizes of the axes that `vmap`s have put before the values.
    idles: Whether even a scalar guard may be false, as in equinox's loops.
    placement: Added last, inside a `shard_map`; see `meshes.py`.
"""

import dataclasses
import enum
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# Part of jit's cache key, so a function that was compiled without its taps is traced again.
collecting = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True)
class TapEffect(jax.debug.DebugEffect):
    """Keeps a tap from being discarded or recomputed, and shows on every enclosing equation."""


TAP_EFFECT = TapEffect()


class Role(enum.Enum):
    """What a `tap_grad_p` is applied to, and so what its transpose does."""

    VALUE = enum.auto()  # the user's value: logs
    TANGENT = enum.auto()  # that value's tangent: logs, but its own tangents do not
    TOO_LATE = enum.auto()  # `collect` has returned: warns
    DROPPED = enum.auto()  # does nothing


tap_p = Primitive("jaxmetrics_tap")
tap_grad_p = Primitive("jaxmetrics_tap_grad")


def bind_tap(tap: Any, values: Sequence[jax.Array]) -> None:
    tap_p.bind(*values, tap=tap, guards=0, lanes=(), idles=False)


def bind_tap_grad(tap: Any, values: Sequence[jax.Array]) -> jax.Array:
    return tap_grad_p.bind(*values, tap=tap, guards=0, lanes=(), idles=False, role=Role.VALUE)


def listed(keys: Iterable[str]) -> str:
    """A few keys, for a message."""
    return ", ".join(map(repr, sorted(set(keys))[:5]))


def refuse(keys: Iterable[str], reason: str) -> NoReturn:
    raise ValueError(f"Cannot collect {listed(keys) or 'taps'} {reason}")


def warn_too_late(keys: Iterable[str]) -> None:
    warnings.warn(
        f"Nothing is logged for {listed(keys)}, which is tapped while a derivative is taken, "
        "because that derivative is taken around collect. Put grad inside, as in collect(grad(f)).",
        stacklevel=2,
    )


def _escaped(*_: Any, tap: Any, **params: Any) -> NoReturn:
    refuse(
        tap.keys,
        "here, since the tap is run apart from the program that collect traced, as under "
        "ensure_compile_time_eval or in a function compiled on its own. Return the value from "
        "there, and tap it in the caller.",
    )


def _tap_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list, list]:
    return tap_p.bind(*primals, **params), []


def _tap_transpose(*_: Any, tap: Any, **params: Any) -> NoReturn:
    refuse(
        tap.keys,
        "from a tangent, which reverse mode never computes. Log the cotangent instead, with "
        "tap_grad or in the backward rule of a custom_vjp.",
    )


def _tap_batch(axis: Any, operands: Sequence, dims: Sequence, **params: Any) -> tuple[list, list]:
    """JAX calls this for constants too, which count once for each lane."""
    return _bind_with_lanes(tap_p, axis, operands, dims, params), []


def _bind_with_lanes(
    primitive: Primitive, axis: Any, operands: Sequence, dims: Sequence, params: dict[str, Any]
) -> Any:
    def widened(position: int, operand: Any, dim: int | None) -> Any:
        if position < params["guards"] and dim is None and not operand.ndim:
            return operand
        return batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    tap = params["tap"]  # None, once it is dropped
    tap = tap and tap.batched(axis.size, dims[params["guards"] :])
    operands = list(map(widened, range(len(operands)), operands, dims))
    return primitive.bind(
        *operands, **params | {"tap": tap, "lanes": (axis.size, *params["lanes"])}
    )


tap_p.multiple_results = True
tap_p.def_effectful_abstract_eval(lambda *_, **params: ([], {TAP_EFFECT}))
tap_p.def_impl(_escaped)
mlir.register_lowering(tap_p, _escaped)
ad.primitive_jvps[tap_p] = _tap_jvp
ad.primitive_transposes[tap_p] = _tap_transpose
batching.fancy_primitive_batchers[tap_p] = _tap_batch


def _value(*operands: Any, guards: int, **params: Any) -> Any:
    return operands[guards]


def _with_value(operands: Sequence[Any], guards: int, value: Any) -> list[Any]:
    return [*operands[:guards], value, *operands[guards + 1 :]]


def _tap_grad_jvp(primals: Sequence, tangents: Sequence, *, role: Role, **params: Any) -> tuple:
    result, tangent = tap_grad_p.bind(*primals, role=role, **params), _value(*tangents, **params)
    if type(tangent) is ad.Zero or role in (Role.TANGENT, Role.DROPPED):
        return result, tangent
    operands = _with_value(primals, params["guards"], tangent)
    role = Role.TANGENT if role is Role.VALUE else role
    return result, tap_grad_p.bind(*operands, role=role, **params)


def _tap_grad_transpose(cotangent: Any, *operands: Any, role: Role, **params: Any) -> list[Any]:
    if type(cotangent) is not ad.Zero:
        if role is Role.TOO_LATE:
            warn_too_late(params["tap"].keys)
        elif role is not Role.DROPPED:
            tap_p.bind(*_with_value(operands, params["guards"], cotangent), **params)
    return _with_value([None] * len(operands), params["guards"], cotangent)


def _tap_grad_batch(axis: Any, operands: Sequence, dims: Sequence, **params: Any) -> tuple:
    dim = _value(*dims, **params)
    if dim is None:  # the lanes share this value, so it has one cotangent: their sum
        pairs = zip(operands, dims, strict=True)
        shared = [x if at is None else jnp.any(x, at) for x, at in pairs]
        return tap_grad_p.bind(*shared, **params), None
    return jnp.moveaxis(_bind_with_lanes(tap_grad_p, axis, operands, dims, params), 0, dim), dim


tap_grad_p.def_abstract_eval(_value)
tap_grad_p.def_impl(_value)
mlir.register_lowering(tap_grad_p, lambda _, *operands, **params: [_value(*operands, **params)])
ad.primitive_jvps[tap_grad_p] = _tap_grad_jvp
ad.primitive_transposes[tap_grad_p] = _tap_grad_transpose
batching.fancy_primitive_batchers[tap_grad_p] = _tap_grad_batch
