"""The JSON Schema of recipes, for completion in editors. `probekit check` is the stricter judge."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from probekit.claims.claim import Claim
from probekit.claims.recovered import Recovered
from probekit.components.registry import KINDS, installed, load, package_of
from probekit.ground.errors import InputError
from probekit.ground.options import Component
from probekit.recipe.cell_plugins import STAGES
from probekit.recipe.recipe import Header
from probekit.stages.stage import Stage

Schema = dict[str, Any]
_VALUES = {"type": ["array", "object"], "description": "A list, {range: [start, end]}, or labels."}
_SWEEP = {
    "type": "object",
    "properties": {"sweep": _VALUES, "as": {"type": "string", "description": "The axis's name."}},
    "required": ["sweep"],
    "additionalProperties": False,
}


class _Lenient(GenerateJsonSchema):
    """An option that only Python can give, such as a tensor, accepts anything."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def recipe_schema() -> Schema:
    definitions: Schema = {"axis": {"anyOf": [_SWEEP, {"type": "string", "pattern": r"^\$\w+$"}]}}
    for kind in KINDS:
        classes: dict[str, type[Component]] = {}
        for name, points in installed()[kind].items():
            for point in points:
                with suppress(InputError):  # a broken plugin spoils nothing else
                    classes[f"{package_of(point)}:{name}" if points[1:] else name] = load(
                        kind, point
                    )
        definitions[kind] = _choice(
            {name: _options(cls, name, definitions) for name, cls in classes.items()}
        )
    data = {
        "anyOf": [
            _ref("datasets"),
            {"type": "array"},
            {"type": "object", "not": {"required": ["use"]}},
        ]
    }
    own = {"data": data, "probes": _many(_ref("probes"))}
    training = {"objective": _ref("objectives"), "optimizers": _many(_ref("optimizers"))}
    classes = {"": Stage, **STAGES}
    stages = {name: _options(cls, name, definitions) for name, cls in classes.items()}
    for name, stage in stages.items():
        stage["properties"] |= own | (training if name == "train" else {})
    bare = stages.pop("")
    definitions["stages"] = {"if": {"required": ["use"]}, "then": _choice(stages), "else": bare}
    interventions = _many(_ref("interventions"))
    arm = {
        "set": {"type": "object", "description": "Dotted paths and their new values."},
        "interventions": interventions,
    }
    claim = Claim.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_Lenient)
    definitions |= {key: _widened(each, False) for key, each in claim.pop("$defs").items()}
    header = _options(Header, "recipe", definitions, swept=False)
    header["properties"] |= {
        "model": _ref("models"),
        "data": data,
        "stages": {"type": "object", "additionalProperties": _ref("stages")},
        "interventions": interventions,
        "axes": {"type": "object", "additionalProperties": _VALUES},
        "arms": {
            "type": "object",
            "additionalProperties": {"properties": arm, "additionalProperties": False},
        },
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
        {"const": name, "description": each.get("description", "")}
        for name, each in plugins.items()
    ]
    use = {"anyOf": [*known, {"type": "string"}, _ref("axis")]}
    cases = [
        {
            "if": {"type": "object", "properties": {"use": {"const": name}}, "required": ["use"]},
            "then": each | {"properties": {"use": True} | each["properties"]},
        }
        for name, each in plugins.items()
    ]
    return {
        "anyOf": [use, {"type": "object", "properties": {"use": use}, "required": ["use"]}],
        "allOf": cases,
    }


def _options(cls: type[BaseModel], name: str, definitions: Schema, swept: bool = True) -> Schema:
    prefix = f"{cls.__name__}."
    made = cls.model_json_schema(
        ref_template=f"#/definitions/{prefix}{{model}}", schema_generator=_Lenient
    )
    definitions |= {
        prefix + key: _widened(each, swept) for key, each in made.pop("$defs", {}).items()
    }
    made.pop("required", None)  # a model's defaults or an arm's `set` may supply it
    return _widened(made, swept) | {
        "title": name,
        "properties": _widened(made, swept).get("properties", {}),
    }


def _widened(schema: Any, swept: bool) -> Any:
    """Let one value stand for a list where the option allows it, and an axis for any value."""
    if not isinstance(schema, dict):
        return schema

    def option(each: Any) -> Any:
        words = {key: each[key] for key in ("description", "default") if key in each}
        return {"anyOf": [_widened(each, swept), *[_ref("axis")] * swept], **words}

    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {key: option(each) for key, each in schema["properties"].items()}
    if "anyOf" in schema:
        schema["anyOf"] = [_widened(each, swept) for each in schema["anyOf"]]
    if "items" in schema:
        schema["items"] = option(schema["items"])
    if schema.pop("x-many", False) and "items" in schema:
        return {"anyOf": [schema, schema["items"]]}
    return schema
