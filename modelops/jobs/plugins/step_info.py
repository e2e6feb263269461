"""A step and its flags, as users see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from modelops.engine.plan import flag_for
from modelops.engine.step import Step


@dataclass(frozen=True, kw_only=True)
class ParamInfo:
    """One parameter of a step, with its command-line flag."""

    name: str
    flag: str
    type: str
    """`boolean`, `integer`, `number`, `string`, `array`, `object`, or the choices joined by `|`."""
    required: bool
    default: Any
    help: str


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """One step as `steps` lists it: what it does, the layouts that it accepts, and its parameters."""

    name: str
    revision: int
    summary: str
    description: str
    accepts: Sequence[str]
    """The layouts that the step can be applied to, as glob patterns."""
    to: str | None
    """The layout that the step converts to, or None."""
    params: Sequence[ParamInfo]


def describe_step(step: Step) -> StepInfo:
    schema = step.params.model_json_schema(by_alias=False)
    params = [
        ParamInfo(
            name=name,
            flag=flag_for(name),
            type=_type_text(schema["properties"][name], schema),
            required=field.is_required(),
            default=None if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True)),
            help=field.description or "",
        )
        for name, field in step.params.model_fields.items()
    ]
    return StepInfo(
        name=step.name,
        revision=step.revision,
        summary=step.summary,
        description=step.description,
        accepts=step.accepts,
        to=step.to,
        params=params,
    )


def _type_text(schema: dict[str, Any], root: dict[str, Any]) -> str:
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "enum" in schema or "const" in schema:
        return "|".join(map(str, schema.get("enum") or [schema["const"]]))
    options = [option for option in schema.get("anyOf", ()) if option.get("type") != "null"]
    return _type_text(options[0], root) if options else str(schema.get("type", "string"))
