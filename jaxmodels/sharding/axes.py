"""What a tensor's axes mean, and the table that puts each meaning on a mesh axis."""

from dataclasses import asdict, dataclass, fields

from jax.sharding import AbstractMesh, Mesh

from jaxmodels.errors import JaxModelsError, unknown

AnyMesh = Mesh | AbstractMesh


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The mesh axis that each named axis is split over, or None to replicate it.

    Attributes:
        batch: Rows of activations and of the cache.
        kv_heads: Key and value heads, each with its group of query heads.
        heads: The query heads within one group. They share the mesh axis of `kv_heads`, and are
            split only over the devices that the KV heads leave spare.
        mlp: The feed-forward width.
        vocab: Rows of the token table and the output head.
        embed: The model's width, in stored weights only. Put it on the axis of `batch` for fully
            sharded training: each weight is then gathered just before it is used.
    """

    batch: str | None = "dp"
    kv_heads: str | None = "tp"
    heads: str | None = "tp"
    mlp: str | None = "tp"
    vocab: str | None = "tp"
    embed: str | None = None

    @classmethod
    def using(cls, *, tp: str | None = "tp", dp: str | None = "dp") -> "Rules":
        """The standard rules, for a mesh that calls its axes something else."""
        return cls(batch=dp, kv_heads=tp, heads=tp, mlp=tp, vocab=tp)


def check_rules(mesh: AnyMesh | None, rules: Rules) -> None:
    if not isinstance(mesh, AnyMesh | None):
        raise JaxModelsError(f"mesh must be a mesh, such as jm.make_mesh(tp=2), not {mesh!r}.")
    if not isinstance(rules, Rules):
        raise JaxModelsError(f"rules must be a jm.Rules, not {rules!r}.")
    sizes = {} if mesh is None else dict(mesh.shape)
    table = asdict(rules)
    problems = [
        f"{name} goes on {axis!r}, which isn't an axis of the mesh"
        for name, axis in table.items()
        if axis not in (*sizes, "tp", "dp", None)  # a mesh may leave out either standard axis
    ]
    problems += [
        f"nothing goes on {axis!r}, so its {size} devices would all do the same work"
        for axis, size in sizes.items()
        if size > 1 and axis not in table.values()
    ]
    problems += [
        f"batch and {name} both go on {axis!r}"
        for name, axis in table.items()
        if name not in ("batch", "embed") and axis is not None and axis == rules.batch
    ]
    if rules.embed not in (rules.batch, None):
        problems.append("embed must go on the same mesh axis as batch, or on none")
    if rules.heads not in (rules.kv_heads, None):
        problems.append("heads must go on the same mesh axis as kv_heads, or on none")
    if problems:
        raise JaxModelsError(
            f"The rules don't fit a mesh with axes {sizes}:",
            problems,
            'Name your axes with, for example, rules=jm.Rules.using(tp="model", dp="data").',
        )


SPLIT_AXES = tuple(field.name for field in fields(Rules))
WHOLE_AXES = (
    *("head_dim", "fused", "position", "token_type", "label"),
    *("channel", "kernel", "rank", "layer"),
)


def check_axis_name(name: str) -> None:
    if name not in SPLIT_AXES + WHOLE_AXES:
        raise JaxModelsError(unknown("The axis name", name, SPLIT_AXES + WHOLE_AXES))


@dataclass(frozen=True)
class Axis:
    """One axis of a parameter, at its true (unpadded) size.

    Where several projections share a parameter, `parts` lists their names and sizes along it.
    """

    name: str
    size: int
    parts: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        check_axis_name(self.name)

    @classmethod
    def fused(cls, **parts: int) -> "Axis":
        """An axis that holds several projections, by their names in files and their sizes."""
        return cls("fused", sum(parts.values()), tuple(parts.items()))
