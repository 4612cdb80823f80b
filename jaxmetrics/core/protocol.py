"""Base classes for metrics that need more than `Metric` offers, as the built-in ones do.

`InputMetric` chooses its inputs. `Unordered` measures each batch alone, and `Wrapper` changes one
thing about another metric.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeGuard, final

from flax import struct

from jaxmetrics.core.batch import Batch, flattened
from jaxmetrics.core.exact import Array, as_floats, is_half
from jaxmetrics.core.metric import Metric, State, is_ours, with_settings

Transform = Callable[[Array], Array]
Masking = Literal["observations", "elements", "sources", "pairs"]

_INHERITED = {"inherited": True}  # marks a field that checkpoints leave to the inner metric


def _overrides(kind: type, *names: str) -> bool:
    return any(name in vars(kind) for name in names)


@struct.dataclass
class Prepared:
    """What `InputMetric.prepare` returns to leave out observations, or to keep each as a row.

    The metric still finds only `values` in `batch.values`.

    Attributes:
        values: A pytree of arrays of one shape.
        mask: Bools of that shape. Where one is false, the observation is left out as if the caller
            had masked it, so it is not counted as non-finite either.
        rows: If true, one observation is a whole row along the arrays' last axis, such as the
            labels of one image. The batch keeps that axis, but the caller's masks and weights do
            not have it. `prepare` must make the elements of a row all finite or all non-finite,
            and the metric needs `flat = False`. If you need only one number from each row, such
            as its norm, return that number from `prepare` instead.
    """

    values: Any
    mask: Array | None = None
    rows: bool = struct.field(default=False, pytree_node=False)


class InputMetric(Metric):
    """A metric that chooses its inputs, and the form in which `update` gets them.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class LargestError(jm.InputMetric):
    ...     sources = ("prediction", "target")
    ...     def prepare(self, prediction, target):
    ...         return abs(jnp.asarray(prediction, float) - jnp.asarray(target, float))
    ...     def init(self): return jm.Max().init()
    ...     def update(self, state, batch): return jm.Max().update(state, batch)
    ...     def merge(self, a, b): return jm.Max().merge(a, b)
    ...     def compute(self, state): return jm.Max().compute(state)
    >>> values = {"prediction": jnp.array([1.0, 5.0]), "target": jnp.array([2.0, 2.0])}
    >>> jm.summarize(jm.Metrics({"worst": LargestError()}).update(values))
    {'worst': 3.0}

    Set the attributes on the class, or make them fields or properties.

    Attributes:
        sources: The names of the values that it reads, relative to the dict in which it is
            declared. None stands for its own key, which is all that it reads by default.
        transform: A function that is applied to the first source before masks and `prepare`. It
            gets one tick's whole value.
        masking: Which masks the caller may pass: one of these, or a tuple with one for each source.
            With `"observations"`, the default, a mask fits the arrays that `prepare` returns.
            With `"elements"`, it may also fit the source, and an observation is left out if any
            of its elements is masked. With `"sources"`, it fits the source, masked elements reach
            `prepare` as 0, and no observation is left out. `"pairs"` is for two sources: it means
            `"observations"` if they have one shape, and otherwise `"sources"`.
        flat: Whether a batch is made a vector, as it is by default. If false, it keeps its shape,
            so that a sharded value need not be gathered. It goes back to true in a subclass that
            overrides `update`, `extend` or `measure`, unless that subclass sets it too.
        on_host: Whether `compute` also works on NumPy states with any leading axes. Results can
            then be computed without the device. It goes back to false in a subclass that
            overrides `compute`, unless that subclass sets it too.
        replicated: Whether every device is fed the same values, so that only one copy counts.
    """

    sources: tuple[Any, ...] = ()
    transform: Transform | None = None
    masking: Masking | tuple[Masking, ...] = "observations"
    flat: bool = True
    on_host: bool = False
    replicated: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # These vouch for particular methods, and the parent's word does not cover new ones.
        if _overrides(cls, "update", "extend", "measure") and not _overrides(cls, "flat"):
            cls.flat = True
        if _overrides(cls, "compute") and not _overrides(cls, "on_host"):
            cls.on_host = False

    def prepare(self, *values: Any) -> Any:
        """Turns one tick's values into `batch.values`: a pytree of arrays of one shape.

        Each element of that shape is one observation. It is skipped, and counted as non-finite, if
        it is not finite in one of the arrays. To make one observation of each vector, reduce the
        last axis here. To leave observations out, return `protocol.Prepared`.

        By default it casts the values to JAX's default float, and returns several as a tuple. If
        you override it, cast them yourself before any arithmetic, as in `jnp.asarray(x, float)`.

        Args:
            values: An array for each of `sources`, in the dtype in which it was logged. Masked and
                non-finite elements are still in it.
        """
        floats = tuple(map(as_floats, values))
        return floats if len(floats) > 1 else floats[0]

    def then(self, earlier: State, later: State) -> State:
        """Joins the states of two intervals that followed each other: by default, `merge`."""
        return self.merge(earlier, later)

    def canonical(self) -> Metric:
        """A metric that has the same `prepare`, state and results: by default, this one.

        Keys whose canonical metrics are equal are stored together, and share compiled code.
        """
        return self


class Unordered(InputMetric):
    """A metric whose result does not depend on the order of the batches, or on how they are cut.

    Write `init`, `measure`, `merge` and `compute`. An update merges the state with what `measure`
    returns. The attributes and `prepare` are those of `InputMetric`.

    >>> class MeanSquare(jm.protocol.Unordered):
    ...     flat = False
    ...     def init(self): return jm.protocol.Total.zero(), jm.protocol.Total.zero()
    ...     def measure(self, batch):
    ...         found = batch.reduce(sums=[jnp.square])
    ...         return found.sums[0], found.weight
    ...     def merge(self, a, b): return a[0] + b[0], a[1] + b[1]
    ...     def compute(self, state): return state[0] / state[1]
    >>> jm.summarize(jm.Metrics().log("x", jnp.array([1.0, 3.0]), MeanSquare()))
    {'x': 5.0}
    """

    @abc.abstractmethod
    def measure(self, batch: Batch) -> State:
        """The state of this batch alone, even if none of its observations is valid."""

    def update(self, state: State, batch: Batch) -> State:
        return self.merge(state, self.measure(batch))

    def extend(self, state: State, batch: Batch) -> State:
        """The state after several ticks, which are measured as one batch."""
        return self.update(state, flattened(batch) if self.flat else batch)


def is_measured(metric: Metric) -> TypeGuard[Unordered]:
    """Whether every update is a `merge` with what `measure` gives."""
    return type(metric).update is Unordered.update and type(metric).extend is Unordered.extend


def _forwarded(name: str) -> Any:
    return property(lambda self: getattr(self.inner, name))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Wrapper(InputMetric):
    """A metric that changes one thing about another, and passes everything else on to it.

    Declare a field `metric` in your subclass, and call that metric's methods through `self.inner`.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class Root(jm.protocol.Wrapper):
    ...     metric: jm.Metric
    ...     def compute(self, state): return jnp.sqrt(self.inner.compute(state))
    >>> jm.summarize(jm.Metrics().log("x", jnp.array([7, 9]), Root(jm.Counter())))
    {'x': 4.0}
    """

    shape: tuple[int, ...] = dataclasses.field(default=(), init=False, metadata=_INHERITED)
    lifetime: bool = dataclasses.field(default=False, init=False, metadata=_INHERITED)

    sources = _forwarded("sources")
    transform = _forwarded("transform")
    masking = _forwarded("masking")
    flat = _forwarded("flat")
    on_host = _forwarded("on_host")
    replicated = _forwarded("replicated")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Forwarding these would bypass the subclass's own methods.
        for own, derived in (("update", "extend"), ("merge", "then"), ("init", "split")):
            if _overrides(cls, own) and not _overrides(cls, derived):
                setattr(cls, derived, getattr(InputMetric, derived))

    def __post_init__(self) -> None:
        metric = vars(self).get("metric")
        if not isinstance(metric, Metric):
            name, remedy = type(self).__name__, "Pass one such as Mean()."
            if isinstance(metric, Mapping | list | tuple):
                remedy = f"It wraps one metric, not a tree of them: give each key its own {name}."
            elif type(metric).__name__ == "Derived":  # which this layer cannot import
                remedy = (
                    f"A Derived has no state to wrap. Put {name} around the metric that it reads, "
                    "and derive from that key."
                )
            raise TypeError(f"{name} got metric={metric!r:.200}. {remedy}")
        vars(self).update(shape=metric.shape, lifetime=metric.lifetime)

    @property
    def inner(self) -> InputMetric:
        """`metric`, with the defaults of `InputMetric` if it is a plain one."""
        return resolve(vars(self)["metric"])

    def prepare(self, *values: Any) -> Any:
        if not is_ours(self) and is_ours(self.inner) and len(values) == 1 and is_half(values[0]):
            values = (
                as_floats(values[0]),
            )  # `Summary` would keep it, and a user's `update` see it
        return self.inner.prepare(*values)

    def init(self) -> State:
        return self.inner.init()

    def update(self, state: State, batch: Batch) -> State:
        return self.inner.update(state, batch)

    def extend(self, state: State, batch: Batch) -> State:
        return self.inner.extend(state, batch)

    def merge(self, a: State, b: State) -> State:
        return self.inner.merge(a, b)

    def then(self, earlier: State, later: State) -> State:
        return self.inner.then(earlier, later)

    def split(self, state: State, n: int) -> State:
        return self.inner.split(state, n)

    def compute(self, state: State) -> Any:
        return self.inner.compute(state)


def _called(name: str) -> Any:
    return lambda self, *arguments: getattr(self.metric, name)(*arguments)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Plain(InputMetric):
    """A plain `Metric`, whose own members of `InputMetric`'s names mean nothing."""

    metric: Metric

    init, update, extend = map(_called, ("init", "update", "extend"))
    merge, split, compute = map(_called, ("merge", "split", "compute"))

    def canonical(self) -> Metric:
        return self.metric


def resolve(metric: Metric) -> InputMetric:
    """Any metric as an `InputMetric`."""
    if isinstance(metric, InputMetric):
        return metric
    return _Plain(metric, shape=metric.shape, lifetime=metric.lifetime)


def with_shape(metric: Metric, shape: tuple[int, ...]) -> Metric:
    """The metric with another `shape`, which a wrapper passes on."""
    if isinstance(metric, Wrapper):
        return with_settings(metric, shape=shape, metric=with_shape(vars(metric)["metric"], shape))
    return with_settings(metric, shape=shape)
