"""The JSON Schema of recipes, for completion in editors. `probekit check` is the stricter judge."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from probekit.claims.claim import Claim
from probekit.claims.recovered import Recovered
from probekit.components.picking import TakesSites
from probekit.components.registry import KINDS, installed, load, package_of
from probekit.ground.errors import InputError
from probekit.recipe.cell_plugins import STAGES
from probekit.recipe.recipe import Header
from probekit.runner.building import SITE_OPTIONS
from probekit.stages.stage import Stage

Schema = dict[str, Any]
_VALUES = {"type": ["array", "object"], "description": "A list, {range: [start, end]}, or labels."}
_SWEEP = {
    "type": "object",
    "properties": {"sweep": _VALUES, "as": {"type": "string", "description": "The axis's name."}},
    "required": ["sweep"],
    "additionalProperties": False,
}
_BEST = {"type": "object", "required": ["top"], "description": "{from: STAGE.NAME, top: 10}"}


class _Lenient(GenerateJsonSchema):
    """An option that only Python can give, such as a tensor, accepts anything."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def recipe_schema() -> Schema:
    definitions: Schema = {"axis": {"anyOf": [_SWEEP, {"type": "string", "pattern": r"^\$\w+$"}]}}
    for kind in KINDS:
        plugins = {}
        for name, points in installed()[kind].items():
            for point in points:
                use = f"{package_of(point)}:{name}" if len(points) > 1 else name
                with suppress(InputError):  # a broken plugin spoils nothing else
                    plugins[use] = _options(load(kind, point), use, definitions)
        definitions[kind] = _choice(plugins)
    splits = {"type": "object", "not": {"required": ["use"]}}
    data = {"anyOf": [_ref("datasets"), {"type": "array"}, splits]}
    bare = _options(Stage, "", definitions)
    stages = {name: _options(cls, name, definitions) for name, cls in STAGES.items()}
    for stage in (bare, *stages.values()):
        stage["properties"] |= {"data": data, "probes": _many(_ref("probes"))}
    stages["train"]["properties"] |= {
        "objective": _ref("objectives"),
        "optimizers": _many(_ref("optimizers")),
    }
    definitions["stages"] = {"if": {"required": ["use"]}, "then": _choice(stages), "else": bare}
    turn = {"type": "object", "required": ["turn", "during"], "not": {"required": ["use"]}}
    interventions = _many({"if": turn, "else": _ref("interventions")})
    changes = {"type": "object", "description": "Dotted paths and their new values."}
    in_an_arm = {"set": changes, "interventions": interventions}
    arm = {"properties": in_an_arm, "additionalProperties": False}
    claim = Claim.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_Lenient)
    definitions |= {key: _widened(part, False) for key, part in claim.pop("$defs").items()}
    header = _options(Header, "recipe", definitions, swept=False)
    header["properties"] |= {
        "model": _ref("models"),
        "data": data,
        "stages": {"type": "object", "additionalProperties": _ref("stages")},
        "interventions": interventions,
        "added": {"type": "object", "description": "By id, the file of a saved module."},
        "axes": {"type": "object", "additionalProperties": _VALUES},
        "arms": {"type": "object", "additionalProperties": arm},
        "analyses": _many(_ref("analyses")),
        "claims": _many(claim),
        "recovered": _many(_widened(Recovered.model_json_schema(schema_generator=_Lenient), False)),
    }
    about = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "probekit recipe"}
    return about | header | {"description": "", "required": ["stages"], "definitions": definitions}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _many(one: Schema) -> Schema:
    return {"if": {"type": "array"}, "then": {"items": one}, "else": one}


def _choice(plugins: dict[str, Schema]) -> Schema:
    """`use` picks the options. Any other name may come from a recipe's own `plugins` file."""
    known = [
        {"const": name, "description": options.get("description", "")}
        for name, options in plugins.items()
    ]
    use = {"anyOf": [*known, {"type": "string"}, _ref("axis")]}
    cases = [
        {
            "if": {"type": "object", "properties": {"use": {"const": name}}, "required": ["use"]},
            "then": options | {"properties": {"use": True} | options["properties"]},
        }
        for name, options in plugins.items()
    ]
    with_options = {"type": "object", "properties": {"use": use}, "required": ["use"]}
    return {"anyOf": [use, with_options], "allOf": cases}


def _options(cls: type[BaseModel], name: str, definitions: Schema, swept: bool = True) -> Schema:
    prefix = f"{cls.__name__}."
    schema = cls.model_json_schema(
        ref_template=f"#/definitions/{prefix}{{model}}", schema_generator=_Lenient
    )
    for key, part in schema.pop("$defs", {}).items():
        definitions[prefix + key] = _widened(part, swept)
    schema.pop("required", None)  # a model's defaults or an arm's `set` may supply it
    options = schema.setdefault("properties", {})
    if issubclass(cls, TakesSites):
        for key in options.keys() & SITE_OPTIONS:
            options[key] = {"anyOf": [options[key], _BEST]} | _words(options[key])
    return _widened(schema, swept) | {"title": name}


def _words(option: Schema) -> Schema:
    return {key: option[key] for key in ("description", "default") if key in option}


def _widened(schema: Any, swept: bool) -> Any:
    """Let one value stand for a list where the option allows it, and an axis for any value."""
    if not isinstance(schema, dict):
        return schema

    def option(part: Any) -> Any:
        choices = [_widened(part, swept)]
        if swept:
            choices.append(_ref("axis"))
        return {"anyOf": choices, **_words(part)}

    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {key: option(part) for key, part in schema["properties"].items()}
    if "anyOf" in schema:
        schema["anyOf"] = [_widened(part, swept) for part in schema["anyOf"]]
    if "items" in schema:
        schema["items"] = option(schema["items"])
    if schema.pop("x-many", False) and "items" in schema:
        return {"anyOf": [schema, schema["items"]]}
    return schema
