"""A JSON schema as llguidance takes it: within limits, and in the keywords that it knows."""

import json
from collections.abc import Iterator, Mapping
from itertools import permutations

from jaxmodels.engine.matcher import SchemaError
from jaxmodels.errors import Json, JsonObject
from jaxmodels.text.replies.formats import JSON, Members
from jaxmodels.text.replies.schemas import Schema, resolved

# llguidance follows a schema by recursion, and overflowing its stack would end the process. It
# also takes time and memory that grow with the square of a pattern, or of an object's properties.
MOST_SUBSCHEMAS = 1000
LONGEST_SCHEMA = 100_000
LONGEST_PATTERN = 2000
_MOST_SET_MEMBERS = 4  # for a set of up to this many values, every order is listed

# The keywords whose values are schemas, lists of them, or objects of them.
_HAS_SCHEMA = ("items", "additionalProperties", "additionalItems")
_HAS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_HAS_OBJECT = ("properties", "patternProperties", "$defs", "definitions")


def prepared(schema: Schema) -> JsonObject:
    """Checked against the limits, and rewritten."""
    try:
        text = json.dumps({**schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"A JSON schema must hold only JSON values: {error}.") from None
    if len(text) > LONGEST_SCHEMA:
        raise SchemaError(_over_limit(f"{len(text):,} characters", LONGEST_SCHEMA))
    _check_size(schema)
    root = json.loads(text)
    try:
        return _rewritten(root, root)
    except RecursionError:
        raise SchemaError("A JSON schema is nested too deeply. Simplify it.") from None


def json_rule(schema: Schema, syntax: Members = JSON) -> str:
    """For one that has been `prepared`. Given free white space, a model may write nothing else."""
    spacing = {"item_separator": syntax.separator, "key_separator": syntax.assign}
    return "%json " + json.dumps({"x-guidance": spacing | {"whitespace_flexible": False}, **schema})


def _rewritten(schema: Json, root: JsonObject) -> Json:
    if not isinstance(schema, dict):
        return schema
    new = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HAS_SCHEMA:
            new[keyword] = _rewritten(value, root)
        elif keyword in _HAS_LIST and isinstance(value, list):
            new[keyword] = [_rewritten(item, root) for item in value]
        elif keyword in _HAS_OBJECT and isinstance(value, dict):
            new[keyword] = {name: _rewritten(item, root) for name, item in value.items()}
    if "uniqueItems" in new:
        new = _without_unique_items(new, root)
    if "propertyNames" in new:
        new = _without_property_names(new, root)
    return new


def _listed_values(schema: Schema) -> list[Json] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _without_unique_items(schema: JsonObject, root: JsonObject) -> JsonObject:
    """No grammar can keep any values from repeating, but a reader of sets drops the repeats."""
    rest = {keyword: value for keyword, value in schema.items() if keyword != "uniqueItems"}
    if not schema["uniqueItems"]:
        return rest
    members = _listed_values(resolved(schema.get("items"), root))
    if members is not None and len(members) <= _MOST_SET_MEMBERS and "enum" not in schema:
        lengths = range(len(members) + 1)
        return rest | {"enum": [[*order] for n in lengths for order in permutations(members, n)]}
    # Too few might be left without the repeats, so llguidance is left to refuse that.
    return rest if schema.get("minItems", 0) in (0, 1) else schema


def _without_property_names(schema: JsonObject, root: JsonObject) -> JsonObject:
    if "properties" in schema or "patternProperties" in schema:
        return schema
    rest = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
    names = resolved(schema["propertyNames"], root)
    value = schema.get("additionalProperties", True)
    closed = rest | {"additionalProperties": False}
    if (listed := _listed_values(names)) is not None:
        return closed | {"properties": dict.fromkeys(map(str, listed), value)}
    rules = names.keys() - {"type", "title", "description"}
    if rules == {"pattern"}:
        return closed | {"patternProperties": {str(names["pattern"]): value}}
    return schema if rules else rest


def _check_size(schema: Schema) -> None:
    """Every object counts as a subschema, since a $ref may point anywhere."""
    subschemas = 0
    for subschema in _objects_in(schema):
        subschemas += 1
        properties = subschema.get("properties")
        if isinstance(properties, Mapping):  # true and false are schemas too
            subschemas += sum(isinstance(value, bool) for value in properties.values())
        _check_patterns(subschema)
    if subschemas > MOST_SUBSCHEMAS:
        raise SchemaError(_over_limit(f"{subschemas:,} subschemas", MOST_SUBSCHEMAS))


def _objects_in(schema: Schema) -> Iterator[Schema]:
    unvisited: list[Json] = [schema]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list | tuple):
            unvisited += value
        elif isinstance(value, Mapping):
            unvisited += value.values()
            yield value


def _check_patterns(subschema: Schema) -> None:
    patterns = [subschema.get("pattern")]
    by_pattern = subschema.get("patternProperties")
    if isinstance(by_pattern, Mapping):
        patterns += by_pattern
    for pattern in patterns:
        if isinstance(pattern, str) and len(pattern) > LONGEST_PATTERN:
            what = f"a pattern of {len(pattern):,} characters"
            raise SchemaError(_over_limit(what, LONGEST_PATTERN))


def _over_limit(what: str, limit: int) -> str:
    return f"A JSON schema has {what}, and the limit is {limit:,}. Simplify it."
