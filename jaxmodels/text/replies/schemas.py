"""What a tool's JSON schema says of the types of its arguments."""

from collections.abc import Iterable, Mapping

from jaxmodels.errors import Json
from jaxmodels.text.conversation import Tool, function_of

Schema = Mapping[str, Json]
Types = frozenset[str] | None  # JSON Schema's names, or None if a value may be of any type
ParameterTypes = Mapping[str, Types]

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MOST_SUBSCHEMAS = 100  # to look at for one parameter, since references may go round in circles


def parameter_types(tools: Iterable[Tool]) -> dict[str, ParameterTypes]:
    """By the tool's name, and then the parameter's."""
    types: dict[str, ParameterTypes] = {}
    for function in map(function_of, tools):
        root = function.get("parameters")
        properties = resolved(root, root).get("properties")
        if not isinstance(properties, Mapping):
            properties = {}
        types[function["name"]] = {key: _types(schema, root) for key, schema in properties.items()}
    return types


def type_name(value: Json) -> str:
    return _TYPE_NAMES[type(value)]


def resolved(schema: Json, root: Json) -> Schema:
    """With the keywords of what its `$ref` names, if that is in `root`. One step is followed."""
    if not isinstance(schema, Mapping):
        return {}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    if not isinstance(target, Mapping):
        return schema
    return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}


def _types(parameter: Json, root: Json) -> Types:
    types: set[str] = set()
    lists_a_word_for_null = False  # as a text, which then wins where there are no quotes
    unvisited = [parameter]
    for _ in range(_MOST_SUBSCHEMAS):
        if not unvisited:
            return frozenset(types - {"null"} if lists_a_word_for_null else types)
        schema = resolved(unvisited.pop(), root)
        if schema.get("nullable") is True:  # as transformers describes an optional parameter
            types.add("null")
        stated = schema.get("type")
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        alternatives = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        lists_a_word_for_null |= isinstance(values, list) and ("None" in values or "null" in values)
        if isinstance(stated, str | list):
            types.update([stated] if isinstance(stated, str) else map(str, stated))
        elif isinstance(values, list):
            types.update(map(type_name, values))
        elif isinstance(alternatives, list):
            unvisited += alternatives
        elif "$ref" in schema:
            unvisited.append(schema)
        else:
            return None
    return None
