"""Traces and evaluates jaxprs, and hides what differs in them between versions of JAX."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import ad

from jaxmetrics.taps.primitives import collecting
from jaxmetrics.taps.taps import take_traced
from jaxmetrics.taps.tracing import internals

Jaxpr = Any  # with or without its constants, which newer versions no longer tell apart
Params = Mapping[str, Any]
Step = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]

# Each swaps one of JAX's implementations for an experimental one, to which no guard applies.
UPGRADE_FLAGS = ("scan3", "remat3", "custom_vjp3", "custom_jvp3")


@contextlib.contextmanager
def without_upgrades() -> Iterator[None]:
    """Turns the upgrade flags off in this thread."""
    names = [name for name in UPGRADE_FLAGS if getattr(jax.config, f"jax_{name}", False)]
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(getattr(internals.config, name)(False))
        try:
            yield
        except Exception as error:
            if names:
                error.add_note(
                    f"jaxmetrics.collect traces with {', '.join(f'jax_{x}' for x in names)} off, "
                    "because taps would be miscounted. Keep code that needs it outside collect."
                )
            raise


@contextlib.contextmanager
def with_taps() -> Iterator[None]:
    """The context in which the user's code is traced."""
    with collecting(True), without_upgrades():
        yield


def trace(
    function: Callable[[], Any], unchanged: Collection[int] = ()
) -> tuple[Jaxpr, Callable[[Sequence[Any]], Any]]:
    """The function's jaxpr with its taps, and what turns the jaxpr's results into its own.

    Arrays whose `id` is in `unchanged` are returned as they are, not through the jaxpr.
    """
    rebuilders = []

    def flat() -> list[jax.Array]:
        arrays, rebuild = take_traced(function(), unchanged)
        rebuilders.append(rebuild)
        return arrays

    with with_taps():
        return jax.make_jaxpr(flat)(), rebuilders[0]


def bind(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def evaluate(jaxpr: Jaxpr, operands: Sequence[Any], step: Step = bind) -> list[Any]:
    """The jaxpr's results, with each equation run by `step`."""
    jaxpr, constants = opened(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
    last_reader = {atom: each for each in jaxpr.eqns for atom in _variables(each.invars)}
    last_reader |= dict.fromkeys(_variables(jaxpr.outvars))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            equation.ctx.manager,
        ):
            results = step(equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
        for variable in _variables(equation.invars):  # outside jit, these hold device memory
            if last_reader[variable] is equation:
                values.pop(variable, None)
    return read(jaxpr.outvars)


def opened(jaxpr: Jaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations' own jaxpr, and its constants."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr, getattr(jaxpr, "consts", ())


def with_equations(jaxpr: Jaxpr, equations: Sequence[core.JaxprEqn], effects: Any) -> Jaxpr:
    inner = opened(jaxpr)[0].replace(eqns=list(equations), effects=effects)
    return inner if isinstance(jaxpr, core.Jaxpr) else jaxpr.replace(jaxpr=inner)


def is_jaxpr(value: Any) -> bool:
    return isinstance(getattr(value, "jaxpr", value), core.Jaxpr) and hasattr(value, "eqns")


def bodies(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    return list(core.jaxprs_in_params(equation.params))


def all_equations(jaxpr: Jaxpr) -> Iterator[core.JaxprEqn]:
    """Those of a jaxpr and of its bodies, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation):
            yield from all_equations(body)


def with_bodies(params: Params, change: Callable[[Jaxpr], Jaxpr]) -> dict[str, Any]:
    """A primitive's parameters, with the jaxprs among them changed."""

    def visit(value: Any) -> Any:
        if is_jaxpr(value):
            return change(value)
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            return getattr(value, "_make", tuple)(map(visit, value))
        return value

    return {name: visit(value) for name, value in params.items()}


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def source_of(function: Any) -> str:
    """`<name> at <file>:<line>`, for the Python function behind a jaxpr or a custom rule."""
    return (function.debug_info.func_src_info or "").replace("\\", "/")


def scan_operands(params: Params, operands: Sequence[Any]) -> tuple[list, list, list]:
    """A scan's constants, first carry and scanned inputs."""
    if "ft_in" in params:
        constants, carried, _ = (len(list(part)) for part in params["ft_in"].unpack())
    else:
        constants, carried = params["num_consts"], params["num_carry"]
    return _cut(operands, constants, carried)


def while_operands(params: Params, operands: Sequence[Any]) -> tuple[list, list, list]:
    """A loop's constants for its condition, those for its body, and its first carry."""
    return _cut(operands, params["cond_nconsts"], params["body_nconsts"])


def manual_axes(params: Params) -> tuple[Any, ...]:
    """The axes that a `shard_map` maps, in the order of its mesh."""
    mapped = params.get("newly_manual_axes", params.get("manual_axes"))
    return tuple(name for name in params["mesh"].axis_names if name in mapped)


def differentiates(current: Any, operands: Sequence[Any]) -> bool:
    """Whether this trace will run the rule of a custom derivative in place of its function."""
    if type(current).__name__ not in ("JVPTrace", "LinearizeTrace"):
        return False
    return any(type(current.to_primal_tangent_pair(x)[1]) is not ad.Zero for x in operands)


def with_more_cotangents(returned: Any, more: Sequence[Any]) -> Any:
    """What a flat backward rule returned, for more operands. Newer versions pair it with logs."""
    if isinstance(returned, tuple):
        return [*returned[0], *more], *returned[1:]
    return [*returned, *more]


def _cut(operands: Sequence[Any], first: int, second: int) -> tuple[list, list, list]:
    end = first + second
    return list(operands[:first]), list(operands[first:end]), list(operands[end:])


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
