"""What a tensor's axes mean, and the table that puts each meaning on a mesh axis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

from jax.sharding import AbstractMesh, Mesh

from jaxmodels.errors import JaxModelsError, unknown

AnyMesh = Mesh | AbstractMesh
MeshAxes = str | tuple[str, ...] | None
RuleTable = dict[str, tuple[str, ...]]  # the mesh axes of each named axis


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The mesh axis, or tuple of them, that each named axis is split over. None replicates it.

    Four mesh axes need no rule. Unless one names them, `batch` and `embed` also go on "fsdp",
    `batch` and `expert` on "ep", `sequence` on "cp", and `stage` on "pp".

    Attributes:
        batch: Rows of activations and of the cache.
        kv_heads: Key and value heads, each with its group of query heads.
        heads: The query heads within one group. They share the mesh axes of `kv_heads`, and are
            split only over the devices that the KV heads leave spare.
        mlp: The feed-forward width.
        vocab: Rows of the embedding matrix and the output head.
        embed: The model's width, in stored matrices only. Put it on an axis of `batch` for FSDP:
            each is then gathered just before it is used.
        expert: The experts of a mixture. Put it on an axis of `batch`.
        sequence: The tokens of a row, for context parallelism.
        stage: The blocks, for pipeline parallelism.
        residual: The tokens of a row again, between sublayers. Put it where `mlp` is for sequence
            parallelism: norms and residuals then hold only their shard.
        custom: A dict with the mesh axes of any names from `jm.Axis.define`.
    """

    batch: MeshAxes = "dp"
    kv_heads: MeshAxes = "tp"
    heads: MeshAxes = "tp"
    mlp: MeshAxes = "tp"
    vocab: MeshAxes = "tp"
    embed: MeshAxes = None
    expert: MeshAxes = None
    sequence: MeshAxes = None
    stage: MeshAxes = None
    residual: MeshAxes = None
    custom: Mapping[str, MeshAxes] | tuple[tuple[str, MeshAxes], ...] = ()

    def __post_init__(self) -> None:
        # Rules are part of a model's static structure, so they must be hashable.
        for name in STANDARD_AXES:
            object.__setattr__(self, name, _hashable(getattr(self, name)))
        custom = dict(self.custom)
        for name in custom:
            if name not in _CUSTOM_AXES:
                problem = unknown("The custom axis", name, _CUSTOM_AXES)
                raise JaxModelsError(f"{problem}, or call jm.Axis.define first.")
        pairs = tuple((name, _hashable(custom[name])) for name in sorted(custom))
        object.__setattr__(self, "custom", pairs)

    @classmethod
    def using(
        cls,
        *,
        tp: MeshAxes = "tp",
        dp: MeshAxes = "dp",
        fsdp: MeshAxes = None,
        ep: MeshAxes = None,
        cp: MeshAxes = None,
        pp: MeshAxes = None,
    ) -> "Rules":
        """The standard rules, for a mesh that calls its axes something else."""
        also_on_rows = _as_tuple(fsdp) + _as_tuple(ep)
        return cls(
            batch=_as_tuple(dp) + also_on_rows if also_on_rows else dp,
            kv_heads=tp,
            heads=tp,
            mlp=tp,
            vocab=tp,
            embed=fsdp,
            expert=ep,
            sequence=cp,
            stage=pp,
        )


MESH_AXES = ("pp", "dp", "fsdp", "cp", "ep", "tp")  # from the one that sends least
# What goes on a mesh axis that no rule names.
_IMPLIED = {
    "fsdp": ("batch", "embed"),
    "ep": ("batch", "expert"),
    "cp": ("sequence",),
    "pp": ("stage",),
}
# The names that need their mesh axes to themselves, each with its exceptions.
_MAY_SHARE_MESH_AXES_WITH = {
    "batch": ("embed", "expert"),
    "expert": ("batch",),
    "sequence": ("batch",),  # which the first line refuses
    "stage": ("batch",),
}
STANDARD_AXES = tuple(field.name for field in fields(Rules) if field.name != "custom")
REPLICATED_AXES = (
    *("head_dim", "fused", "position", "token_type", "label"),
    *("channel", "kernel", "rank", "layer", "router", "slot"),
)
_CUSTOM_AXES: dict[str, str | None] = {}  # each with the standard axis that it is split like


def rule_table(rules: Rules) -> RuleTable:
    """The mesh axes of each name that has a rule, with those that are implied."""
    given = {name: getattr(rules, name) for name in STANDARD_AXES} | dict(rules.custom)
    table = {name: _as_tuple(mesh_axes) for name, mesh_axes in given.items()}
    for mesh_axis, names in _IMPLIED.items():
        if not _is_used(mesh_axis, table):
            table |= {name: (*table[name], mesh_axis) for name in names}
    return table


def check_rules(mesh: AnyMesh | None, rules: Rules) -> None:
    if not isinstance(mesh, AnyMesh | None):
        raise JaxModelsError(f"mesh must be a mesh, such as jm.make_mesh(tp=2), not {mesh!r}.")
    if not isinstance(rules, Rules):
        raise JaxModelsError(f"rules must be a jm.Rules, not {rules!r}.")
    sizes = {} if mesh is None else dict(mesh.shape)
    table = rule_table(rules)
    problems = [*_problems_with_the_mesh(table, sizes), *_problems_between_rules(table)]
    if problems:
        raise JaxModelsError(
            f"The rules don't fit a mesh with axes {sizes}:",
            problems,
            'Name your axes with, for example, rules=jm.Rules.using(tp="model", dp="data").',
        )


def _problems_with_the_mesh(table: RuleTable, sizes: Mapping[str, int]) -> Iterator[str]:
    for name, mesh_axes in table.items():
        if len(set(mesh_axes)) < len(mesh_axes):
            yield f"{name} names a mesh axis twice"
        for mesh_axis in mesh_axes:
            if mesh_axis not in (*sizes, *MESH_AXES):  # a mesh may leave out a standard axis
                yield f"{name} goes on {mesh_axis!r}, which isn't an axis of the mesh"
    for mesh_axis, size in sizes.items():
        if size > 1 and not _is_used(mesh_axis, table):
            yield f"nothing goes on {mesh_axis!r}, so its {size} devices would all do the same work"


def _problems_between_rules(table: RuleTable) -> Iterator[str]:
    for name, companions in _MAY_SHARE_MESH_AXES_WITH.items():
        for other in table:
            if other == name or other in companions:
                continue
            for mesh_axis in table[other]:
                if mesh_axis in table[name]:
                    yield f"{name} and {other} both go on {mesh_axis!r}"
    for name in ("embed", "expert"):
        if not set(table[name]) <= set(table["batch"]):
            yield f"{name} must go on the same mesh axis as batch, or on none"
    for name, leader in [("residual", "mlp"), ("heads", "kv_heads")]:
        if table[name] not in (table[leader], ()):
            yield f"{name} must go on the same mesh axis as {leader}, or on none"


def _is_used(mesh_axis: str, table: RuleTable) -> bool:
    return any(mesh_axis in mesh_axes for mesh_axes in table.values())


def default_rule(name: str) -> str | None:
    """The name whose rule applies to `name` when it has none of its own. A typo raises."""
    known = (*STANDARD_AXES, *REPLICATED_AXES, *_CUSTOM_AXES)
    if name not in known:
        raise JaxModelsError(unknown("The axis name", name, known))
    return _CUSTOM_AXES.get(name)


def _hashable(axes: MeshAxes | list[str]) -> MeshAxes:
    return tuple(axes) if isinstance(axes, list) else axes


def _as_tuple(axes: MeshAxes | list[str]) -> tuple[str, ...]:
    if not axes:
        return ()
    return (axes,) if isinstance(axes, str) else tuple(axes)


@dataclass(frozen=True)
class Axis:
    """One axis of a parameter, at its true (unpadded) size.

    Where several projections share a parameter, `parts` lists their names and sizes along it.
    """

    name: str
    size: int
    parts: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        default_rule(self.name)  # which refuses a name that isn't known

    @staticmethod
    def define(name: str, *, like: str | None = None) -> None:
        """Add an axis name for your own layers.

        Args:
            name: What the axis means, such as "state".
            like: "mlp" or "vocab", to split it as that axis is split. By default it is
                replicated. `jm.Rules(custom=...)` overrides either.
        """
        if like not in ("mlp", "vocab", None):
            raise JaxModelsError(unknown("like", like, ["mlp", "vocab", "None"]))
        if name in STANDARD_AXES + REPLICATED_AXES or _CUSTOM_AXES.get(name, like) != like:
            raise JaxModelsError(f"The axis name {name!r} already has a meaning. Choose another.")
        _CUSTOM_AXES[name] = like

    @classmethod
    def fused(cls, **parts: int) -> "Axis":
        """An axis that holds several projections, by their names in files and their sizes."""
        return cls("fused", sum(parts.values()), tuple(parts.items()))


class GatheredAxis(Axis):
    """`embed` in a matrix that only our kernels read. They trim it, so FSDP is free to pad it."""


def axis_list(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    if isinstance(axes, Axis):
        raise JaxModelsError("Axes come in lists, as in jm.Linear(make, [embed], [mlp], ...).")
    return tuple(axes)


def gathered(axes: Sequence[Axis]) -> list[Axis]:
    """The axes of a matrix that only our kernels read: `embed` becomes a `GatheredAxis`."""
    return [
        GatheredAxis(axis.name, axis.size) if axis.name == "embed" else axis
        for axis in axis_list(axes)
    ]
