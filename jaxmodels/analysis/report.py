"""What `jm.analyze` returns: plain data, with budgets that tests can pin."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from jaxmodels.analysis import tables
from jaxmodels.analysis.collectives import KINDS, Collective
from jaxmodels.analysis.operations import Node
from jaxmodels.analysis.saved import SavedTensor
from jaxmodels.display import Displayed, Table, as_text
from jaxmodels.errors import JaxModelsError, JsonObject, unknown


@dataclass(frozen=True, kw_only=True)
class Variable:
    """An array that the function takes.

    Attributes:
        shape: As it is stored, padding included.
        axes: Its named axes, if it is one of our parameters.
        mesh_axes: For each dimension, the mesh axes that split it.
        bytes: On each device.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[str, ...] | None
    mesh_axes: tuple[tuple[str, ...], ...]
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Memory:
    """XLA's plan for one device, in bytes. `donated` is counted in arguments and in outputs."""

    arguments: int
    outputs: int
    temporary: int
    donated: int
    total: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Displayed):
    """What a function contains, before and after compilation.

    Attributes:
        variables: The weights among its arguments.
        inputs: Its other array arguments.
        operations: How often each kind runs, through nested calls and loops.
        graph: Its arguments and operations in order, for `jm.plot_graph`.
        collectives: Every exchange in the compiled program, in order.
        saved: What it keeps for the backward pass, or None if `wrt` wasn't given.
        flops: On each device, by XLA's estimate.
        memory: On each device, by XLA's plan.
        notes: What to bear in mind about these figures.
    """

    name: str
    variables: list[Variable]
    inputs: list[Variable]
    operations: dict[str, int]
    graph: list[Node]
    collectives: list[Collective]
    saved: list[SavedTensor] | None
    flops: float | None
    memory: Memory | None
    notes: list[str]

    def to_dict(self) -> JsonObject:
        """Dicts, lists and numbers, ready for JSON."""
        return asdict(self)

    def _tables(self) -> list[Table]:
        return tables.of_report(self)

    def assert_collectives(
        self, *, axes: Sequence[str] | None = None, max_bytes: int | None = None, **counts: int
    ) -> None:
        """Pin the communication, as in `assert_collectives(all_reduce=5, axes=["tp"])`.

        Args:
            axes: The only mesh axes that may carry any.
            max_bytes: A limit on the sum over every execution.
            counts: Exactly how often each kind executes. A kind that isn't named must not.
        """
        __tracebackhide__ = True
        kinds = [kind.replace("-", "_") for kind in KINDS]
        for kind in counts:
            if kind not in kinds:
                raise JaxModelsError(unknown("The collective", kind, kinds))
        allowed = [axes] if isinstance(axes, str) else axes
        actual: Counter[str] = Counter()
        problems, total = [], 0
        for collective in self.collectives:
            if collective.count is None:
                problems.append(f"{collective.kind} in a loop of unknown length: analyze its body")
            else:
                actual[collective.kind.replace("-", "_")] += collective.count
                total += collective.count * collective.bytes
            if allowed is not None and any(_is_outside(axis, allowed) for axis in collective.axes):
                problems.append(f"{collective.kind} over {', '.join(collective.axes)}")
        problems += _differences(dict.fromkeys(kinds, 0) | counts, actual)
        if max_bytes is not None and total > max_bytes:
            problems.append(f"{total:,} bytes, over the limit of {max_bytes:,}")
        _fail_on(problems, tables.of_collectives(self))

    def assert_no_gathered_weights(self) -> None:
        """Fail if any weight is all-gathered, which outside FSDP means a bad sharding."""
        __tracebackhide__ = True
        names = {name for collective in self.collectives for name in collective.gathered_weights}
        _fail_on([f"{name} is gathered" for name in sorted(names)], tables.of_collectives(self))

    def assert_operations(self, counts: dict[str, int] | None = None, /, **more: int) -> None:
        """Pin how often these operations run, as in `assert_operations(dot_general=4)`."""
        __tracebackhide__ = True
        wanted = {**(counts or {}), **more}
        _fail_on(_differences(wanted, Counter(self.operations)), tables.of_operations(self))

    def assert_saved(self, *, max_bytes: int) -> None:
        """Limit what is kept for the backward pass, not counting the arguments themselves."""
        __tracebackhide__ = True
        if self.saved is None:
            raise JaxModelsError("Nothing was differentiated. Pass wrt= to jm.analyze.")
        total = sum(tensor.bytes for tensor in self.saved if not tensor.is_argument)
        if total > max_bytes:
            problem = f"{total:,} bytes are saved, over the limit of {max_bytes:,}"
            _fail_on([problem], tables.of_saved(self.saved))

    def assert_memory(self, *, max_bytes: int) -> None:
        """Limit `memory.total`, on each device."""
        __tracebackhide__ = True
        if self.memory is None:
            raise JaxModelsError("This backend doesn't report its memory.")
        if self.memory.total > max_bytes:
            problem = f"{self.memory.total:,} bytes are needed, over the limit of {max_bytes:,}"
            _fail_on([problem], tables.of_cost(self))


def _is_outside(axis: str, allowed: Sequence[str]) -> bool:
    """Allowing `tp` also allows its views, `tp.kv` and `tp.q`."""
    return axis not in allowed and axis.partition(".")[0] not in allowed


def _differences(expected: dict[str, int], actual: Counter[str]) -> list[str]:
    return [
        f"{name}: expected {count}, found {actual[name]}"
        for name, count in expected.items()
        if actual[name] != count
    ]


def _fail_on(problems: list[str], evidence: Table) -> None:
    __tracebackhide__ = True  # so that pytest points at the caller
    if problems:
        raise AssertionError("\n".join([*dict.fromkeys(problems), "", as_text([evidence])]))
