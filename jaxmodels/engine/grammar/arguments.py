"""The grammar of a call's arguments: a tool's schema, in the syntax that its model writes.

llguidance follows a schema only as JSON. So for another syntax, the arguments' names and their
strings get rules of their own, and whatever that syntax writes as JSON is left to llguidance.
"""

import json
import re
from collections.abc import Callable, Mapping

from jaxmodels.engine.grammar.json_schemas import json_rule, prepared
from jaxmodels.engine.grammar.lark import ANY_TEXT, Rules, either, quoted, regex, without
from jaxmodels.engine.matcher import SchemaError
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.text.replies.formats import Members, Tags
from jaxmodels.text.replies.marks import TAG
from jaxmodels.text.replies.schemas import Schema, resolved, type_name

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator"}
_ANNOTATIONS |= {"$schema", "$id", "$comment", "$defs", "definitions", "readOnly", "writeOnly"}
# These would be ignored by the rules here, so they are refused. Within JSON, llguidance decides.
_UNFOLLOWED = {"not", "if", "allOf", "prefixItems", "contains", "uniqueItems", "propertyNames"}
_UNFOLLOWED |= {"patternProperties", "minProperties", "maxProperties", "dependentRequired"}
_UNFOLLOWED |= {"dependencies", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-][012][0-9]:[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@([A-Za-z0-9-]+\.)+[A-Za-z]{2,}",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&()*+,;=%-]+",
}
_ANY_KEY = r"""/[^\s<>"'=:,(){}\[\]]+/"""


def parameters_of(tool: Schema) -> JsonObject:
    """A tool takes only the parameters that it lists, if it lists any."""
    parameters = tool.get("parameters") or {"properties": {}}
    if not isinstance(parameters, Mapping):
        raise JaxModelsError(f"The parameters of the tool {tool['name']} must be a JSON schema.")
    takes_any = "properties" not in parameters
    return prepared({"type": "object", "additionalProperties": takes_any, **parameters})


def arguments_rule(rules: Rules, syntax: Members | Tags, parameters: JsonObject) -> str:
    if isinstance(syntax, Members) and syntax.is_json:
        return rules.rule(json_rule(parameters, syntax))
    return rules.rule(_Writer(rules, syntax, parameters).arguments())


class _Writer:
    def __init__(self, rules: Rules, syntax: Members | Tags, root: JsonObject) -> None:
        self._rules = rules
        self._syntax = syntax
        self._root = root
        self._named: dict[str, str] = {}  # the rule of each schema that may hold itself
        # Where strings are between tags, a list or an object isn't JSON either.
        self._nests = isinstance(syntax, Members) and TAG.fullmatch(syntax.quote) is not None

    def arguments(self) -> str:
        schema = resolved(self._root, self._root)
        if schema.keys() & {"anyOf", "oneOf", "enum", "const"}:
            raise _unfollowed("a choice among whole sets of parameters")
        if isinstance(self._syntax, Members):
            return self._object(schema, self._syntax)
        syntax = self._syntax
        return self._members(schema, lambda key, value: self._tagged(key, value, syntax), "")

    # Objects

    def _members(
        self, schema: Schema, member: Callable[[str | None, Json], str], separator: str
    ) -> str:
        """Its properties in order, each once. Other keys are allowed only if it lists none."""
        _require_followed(schema)
        separator = self._rules.literal(separator)
        others = schema.get("additionalProperties", True)
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise _unfollowed("properties that aren't an object, or required ones not in a list")
        properties = properties | {str(key): others for key in required if key not in properties}
        if not properties:
            any_member = self._rules.rule(member(None, others)) if others is not False else ""
            return any_member and f"({any_member} ({separator} {any_member})*)?"

        # The rules for the properties from each one on, if one has come before or none has.
        after_one, at_first = "", ""
        keys = sorted(properties, key=str.lower) if self._syntax.sorts_keys else list(properties)
        for key in reversed([key for key in keys if properties[key] is not False]):
            written = self._rules.rule(member(key, properties[key]))
            first = f"{written} {after_one}"
            if key in required:
                at_first = self._rules.rule(first)
                after_one = self._rules.rule(f"{separator} {first}")
            else:
                at_first = self._rules.rule(f"{first} | {at_first}" if at_first else f"({first})?")
                after_one = self._rules.rule(f"({separator} {written})? {after_one}")
        return at_first

    def _object(self, schema: Schema, syntax: Members) -> str:
        def member(key: str | None, value: Json) -> str:
            return f"{self._key('', key, syntax.assign)} {self._value(value, syntax)}"

        members = self._members(schema, member, syntax.separator)
        return f"{quoted(syntax.opening)} {members} {quoted(syntax.closing)}"

    def _key(self, before: str, key: str | None, after: str) -> str:
        rules = self._rules
        if key is None:
            return f"{rules.literal(before)} {rules.sequence(rules.split(after), after=_ANY_KEY)}"
        return rules.sequence([*rules.split(before), key, *rules.split(after)])

    # Values

    def _choices(self, schema: Json, depth: int = 0) -> list[Schema]:
        """It as alternatives that each have one type, or one value under "const"."""
        if depth > 32:
            raise _unfollowed("a $ref that leads only to itself")
        schema = resolved(schema, self._root)
        if "$ref" in schema:
            return self._choices(schema, depth + 1)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            if not isinstance(values, list) or not values:
                raise _unfollowed("an enum that isn't a list of values")
            return [{"type": type_name(value), "const": value} for value in values]

        keyword = next((word for word in ("anyOf", "oneOf", "allOf") if word in schema), None)
        if keyword is None:
            stated = schema.get("type", _ALL_TYPES)
            types = list(stated) if isinstance(stated, list | tuple) else [stated]
            types += ["null"] * (schema.get("nullable") is True)
            return [{**schema, "type": type} for type in types]
        options = schema[keyword]
        if not isinstance(options, list) or (keyword == "allOf" and len(options) != 1):
            raise _unfollowed(f"this {keyword}")
        shared = {key: schema[key] for key in schema.keys() - _ANNOTATIONS - {keyword}}
        options = [resolved(option, self._root) for option in options]
        if any(option.get(key, shared[key]) != shared[key] for option in options for key in shared):
            raise _unfollowed(f"a keyword both within its {keyword} and beside it")
        return [
            choice
            for option in options
            for choice in self._choices({**shared, **option}, depth + 1)
        ]

    def _value(self, schema: Json, syntax: Members) -> str:
        key = json.dumps(schema)
        if key not in self._named:
            self._named[key] = name = self._rules.rule("")
            choices = [self._typed_value(choice, syntax) for choice in self._choices(schema)]
            self._rules.redefine(name, either(choices))
        return self._named[key]

    def _typed_value(self, schema: Schema, syntax: Members) -> str:
        kind = schema["type"]
        if kind == "string":
            return self._quoted_string(schema, syntax)
        if not self._nests or kind not in ("array", "object") or "const" in schema:
            return self._json(schema)
        if kind == "object":
            return self._object(schema, syntax)
        _require_followed(schema)
        item, separator = self._value(schema.get("items", True), syntax), quoted(syntax.separator)
        fewest, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        more = f"{{{max(fewest - 1, 0)},{'' if most is None else max(most - 1, 0)}}}"
        items = item if most == 1 else f"{item} ({separator} {item}){more}"
        return '"[" ' + ("" if most == 0 else items if fewest else f"({items})?") + ' "]"'

    def _json(self, schema: Schema) -> str:
        """For a value that isn't a string."""
        true, false, null = self._syntax.constants
        if schema["type"] == "null":
            return quoted(null)
        if schema["type"] == "boolean":
            values = [schema["const"]] if "const" in schema else [True, False]
            return either(quoted(true if value else false) for value in values)
        # Its references must lead where they did, so the root goes along.
        document = {**schema, "$defs": {"root": {**self._root}}}
        text = json.dumps(document).replace('"$ref": "#', '"$ref": "#/$defs/root')
        has_references = "$ref" in json.dumps({**schema})
        return self._rules.rule(json_rule(json.loads(text) if has_references else schema))

    def _quoted_string(self, schema: Schema, syntax: Members) -> str:
        quote = syntax.quote
        if self._nests or not syntax.has_escapes:
            return f"{self._rules.literal(quote)} {self._text_until(schema, quote)}"
        if "const" in schema:
            text = json.dumps(schema["const"], ensure_ascii=False)[1:-1]
            return quoted(quote + (text if quote == '"' else _single_quoted(text)) + quote)
        body = rf"/([^{quote}\\\n]|\\[{quote}\\nrt])*/"
        if constraint := _string_constraint(schema):  # which doesn't know escapes
            body = rf"({constraint}) & /[^{quote}\\\n]*/"
        return self._rules.terminal(f"{quoted(quote)} ({body}) {quoted(quote)}")

    def _text_until(self, schema: Schema, closing: str) -> str:
        """A string as it is, and the `closing` that it therefore can't contain."""
        rules = self._rules
        pieces = rules.split(closing)
        if "const" in schema:
            return rules.sequence([schema["const"], *pieces])
        body = _string_constraint(schema) or ANY_TEXT
        if all(isinstance(piece, str) for piece in pieces):
            body = without(rules.marks.spell(closing).strip(), body)
            if isinstance(self._syntax, Tags):  # a parser takes that for a forgotten closing
                body = without(rules.marks.spell(self._syntax.opening).strip(), body)
        return rules.sequence(pieces, after=body)

    def _tagged(self, key: str | None, schema: Json, syntax: Tags) -> str:
        alternatives = []
        choices = self._choices(schema)
        if (
            not schema or schema is True
        ):  # a text covers all the rest, and is read as what it spells
            choices = choices[: 1 if syntax.before_string == syntax.before_other else None]
        for choice in choices:
            if choice["type"] == "string":
                opening = self._key(syntax.opening, key, syntax.before_string)
                alternatives.append(f"{opening} {self._text_until(choice, syntax.closing)}")
            else:
                opening = self._key(syntax.opening, key, syntax.before_other)
                closing = self._rules.literal(syntax.closing)
                alternatives.append(f"{opening} {self._json(choice)} {closing}")
        return either(alternatives)


def _string_constraint(schema: Schema) -> str:
    """A terminal's body for the texts that it allows, or "" if it allows any."""
    _require_followed(schema)
    bodies = []
    if "pattern" in schema:
        bodies.append(_pattern(str(schema["pattern"])))
    if "format" in schema:
        if str(schema["format"]) not in _FORMATS:
            raise _unfollowed(f"the format {schema['format']!r:.40}")
        bodies.append(regex(_FORMATS[schema["format"]]))
    fewest, most = _count(schema, "minLength"), _count(schema, "maxLength")
    if fewest or most is not None:
        bodies.append(f"/(?s:.{{{fewest or 0},{'' if most is None else most}}})/")
    return " & ".join(f"({body})" for body in bodies)


def _pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text, unless it is anchored."""
    is_at_start = pattern.startswith("^")
    is_at_end = re.search(r"(?<!\\)(\\\\)*\$$", pattern) is not None
    inner = pattern[is_at_start : len(pattern) - is_at_end].replace("\\d", "[0-9]")
    before, after = ("" if is_anchored else ANY_TEXT for is_anchored in (is_at_start, is_at_end))
    return f"{before} {regex(f'({inner})')} {after}"


def _single_quoted(json_text: str) -> str:
    return re.sub(r"\\.|'", lambda m: {"'": "\\'", '\\"': '"'}.get(m[0], m[0]), json_text)


def _count(schema: Schema, keyword: str) -> int | None:
    count = schema.get(keyword)
    if count is not None and (type(count) is not int or count < 0):
        raise _unfollowed(f"a {keyword} that isn't a whole number")
    return count


def _require_followed(schema: Schema) -> None:
    if keywords := sorted(schema.keys() & _UNFOLLOWED):
        raise _unfollowed(keywords[0])


def _unfollowed(what: str) -> SchemaError:
    return SchemaError(
        f"This JSON schema can't be followed: it has {what}, which isn't supported in the syntax "
        "that this model writes its arguments in."
    )
