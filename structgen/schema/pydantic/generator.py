"""Pydantic's schema generator, changed wherever its schema and its validation disagree."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic import EncodedBytes, PydanticInvalidForJsonSchema
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit, SchemaValidator

from structgen.schema.pydantic import aliases, durations, numbers, strings, temporal, validators
from structgen.schema.pydantic.constraints import Core, with_constraints_inside
from structgen.schema.pydantic.patterns import Schema

_SCALAR_TYPES = ["string", "number", "boolean", "null"]
_BOUNDS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class _Role:
    """What a value is to its container."""

    key: bool = False
    hashed: bool = False
    distinct: bool = False
    """The container has a least size, so values that are equal once parsed must look equal."""


class TightJsonSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._role = _Role()
        self._core_definitions: dict[str, Core] = {}
        self._inlining: set[str] = set()

    @property
    def mode(self) -> Any:
        return "validation"  # whatever a model's `json_schema_mode_override` says

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def generate(self, schema: Any, mode: Any = "validation") -> Schema:
        result = super().generate(schema, mode)
        return result | validators.annotation(schema, self._core_definitions)

    def definitions_schema(self, schema: Any) -> Schema:
        self._core_definitions.update({each["ref"]: each for each in schema["definitions"]})
        with self._acting_as(_Role()):
            super().definitions_schema({**schema, "schema": {"type": "any"}})  # type: ignore[typeddict-item]
        return self.generate_inner(schema["schema"])

    def generate_inner(self, schema: Any) -> Schema:
        schema = with_constraints_inside(schema, self._core_definitions)
        if self._role != _Role():
            # A shared definition cannot depend on a role, so here it is written out.
            schema = {key: value for key, value in schema.items() if key != "ref"}
        result = super().generate_inner(schema)
        metadata = schema.get("metadata", {})
        functions = metadata.get("pydantic_js_annotation_functions", ())
        if functions or "pydantic_js_functions" in metadata:
            target = self.resolve_ref_schema(result) if "ref" in schema else result
            owners = (getattr(each, "__self__", None) for each in functions)
            is_text = not any(isinstance(each, EncodedBytes) for each in owners)
            strings.tighten_format(target, is_text, self._role.distinct)
        if result.get("minLength"):
            strings.drop_display_name(result)
        return result

    def definition_ref_schema(self, schema: Any) -> Schema:
        name = schema["schema_ref"]
        if self._role == _Role() or name in self._inlining or name not in self._core_definitions:
            return super().definition_ref_schema(schema)
        self._inlining.add(name)
        try:
            definition: Any = self._core_definitions[name]
            return self.generate_inner(definition)
        finally:
            self._inlining.remove(name)

    @contextmanager
    def _acting_as(self, role: _Role) -> Iterator[None]:
        earlier, self._role = self._role, role
        try:
            yield
        finally:
            self._role = earlier

    # Scalars

    def any_schema(self, schema: Any) -> Schema:
        if not self._role.hashed or self._role.key:
            return {}
        return self._without_twins({"type": _SCALAR_TYPES})

    def bool_schema(self, schema: Any) -> Schema:
        return {"enum": ["true", "false"]} if self._role.key else super().bool_schema(schema)

    def int_schema(self, schema: Any) -> Schema:
        if self._role.key:
            return numbers.number_text(schema, distinct=self._role.distinct)
        return numbers.plain_number(schema, "integer")

    def float_schema(self, schema: Any) -> Schema:
        if self._role.key:
            return numbers.number_text(schema, distinct=self._role.distinct)
        return numbers.plain_number(schema, "number")

    def decimal_schema(self, schema: Any) -> Schema:
        as_text = numbers.number_text(schema, distinct=self._role.distinct)
        options = numbers.decimal_number(schema)
        if self._role.key or not options:
            return as_text
        # A set has one form only; and no small pattern holds a string to a step such as 0.03.
        if not self._role.distinct and numbers.has_exact_text(schema):
            options.append(as_text)
        return self.get_flattened_anyof(options)

    def fraction_schema(self, schema: Any) -> Schema:
        if self._role.key:
            return numbers.number_text(schema, distinct=self._role.distinct)
        number = numbers.bounded_number(schema)
        if self._role.distinct or any(schema.get(name) is not None for name in _BOUNDS):
            return number
        return {"anyOf": [number, dict(strings.FRACTION)]}

    def complex_schema(self, schema: Any) -> Schema:
        return dict(strings.COMPLEX)

    def str_schema(self, schema: Any) -> Schema:
        return strings.text_schema(schema, self._config, self._role.distinct)

    def bytes_schema(self, schema: Any) -> Schema:
        return strings.bytes_schema(schema, self._config.val_json_bytes, self._role.distinct)

    def uuid_schema(self, schema: Any) -> Schema:
        return strings.uuid_schema(schema, self._role.distinct)

    def url_schema(self, schema: Any) -> Schema:
        return strings.url_schema(schema, self._is_strict(schema))

    multi_host_url_schema = url_schema

    def _is_strict(self, schema: Core) -> bool:
        return bool(schema.get("strict", self._config.strict))

    def date_schema(self, schema: Any) -> Schema:
        alone = self._is_strict(schema) or self._role.distinct
        return self._or_number(temporal.date_schema(schema, alone), schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return self._or_number(temporal.datetime_schema(schema, self._is_strict(schema)), schema)

    def time_schema(self, schema: Any) -> Schema:
        return self._or_number(temporal.time_schema(schema), schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        return self._or_number(durations.timedelta_schema(schema), schema)

    def _or_number(self, text: Schema, schema: Core) -> Schema:
        """A bare number names no unit, so it is offered only if the model would dump one."""
        settings = self._config.config_dict
        writes = settings.get("ser_json_temporal", "iso8601") != "iso8601" or (
            schema["type"] == "timedelta" and settings.get("ser_json_timedelta") == "float"
        )
        if not writes or self._role.key or self._is_strict(schema):
            return text
        return {"anyOf": [text, {"type": "number"}]}

    def literal_schema(self, schema: Any) -> Schema:
        return self._listed(super().literal_schema(schema), schema)

    def enum_schema(self, schema: Any) -> Schema:
        return self._listed(super().enum_schema(schema), schema)

    def _listed(self, result: Schema, schema: Any) -> Schema:
        """Keep the values that validate from JSON, which a tuple or a date in an enum does not."""
        validator = SchemaValidator(schema)
        everything = [result["const"]] if "const" in result else result["enum"]
        listed = [each for each in everything if numbers.is_within(each, schema)]
        if self._role.key:
            listed = [each if isinstance(each, str) else json.dumps(each) for each in listed]
            keys = SchemaValidator({"type": "dict", "keys_schema": schema})
            return {"enum": [each for each in listed if _validates(keys, {each: None})]}
        kept = [each for each in listed if _validates(validator, each)]
        # If none does, a validator in front of this one presumably converts them.
        return result | {"enum": kept} if 0 < len(kept) < len(everything) else result

    # Validators

    def function_after_schema(self, schema: Any) -> Schema:
        result = super().function_after_schema(schema)
        if getattr(schema["function"]["function"], "__qualname__", "") == "ByteSize._validate":
            text, number = result["anyOf"]
            if number != {"type": "integer", "minimum": 0}:
                return dict(number)  # bounds cannot be put on "1.5 GiB"
            return {"anyOf": [text | strings.BYTE_SIZE, number]}
        return result

    def chain_schema(self, schema: Any) -> Schema:
        """A string's constraints behind a validator are further steps, which Pydantic omits."""
        first, *rest = schema["steps"]
        if any(getattr(step.get("cls"), "__name__", "") == "Hashable" for step in rest):
            return {"type": _SCALAR_TYPES}
        texts = [step["schema"] for step in rest if step.get("schema", {}).get("type") == "str"]
        more = [
            self.str_schema(each) for each in texts if "pattern" in each or "ascii_only" in each
        ]
        result = self.generate_inner(first)
        if not more:
            return result
        strings.drop_display_name(result)
        return {"allOf": [result, *more]}

    def default_schema(self, schema: Any) -> Schema:
        result = super().default_schema(schema)
        try:
            json.dumps(result.get("default"), allow_nan=False)
        except ValueError:
            del result["default"]
        return result

    # Unions

    def union_schema(self, schema: Any) -> Schema:
        result = super().union_schema(schema)
        kinds = {option.get("type") == "boolean" for option in result.get("anyOf", ())}
        return self._without_twins(result) if len(kinds) == 2 else result

    def _without_twins(self, result: Schema) -> Schema:
        """To Python, True is 1."""
        return result | {"not": {"enum": [0, 1]}} if self._role.distinct else result

    def tagged_union_schema(self, schema: Any) -> Schema:
        """The tag is needed even where it has a default. It keeps the branches apart."""
        tag = schema["discriminator"]
        if isinstance(tag, list):
            tag = tag[0 if self._config.validate_by_alias is False else -1]
            tag = tag[0] if isinstance(tag, list) else tag
        choices = {id(choice): choice for choice in schema["choices"].values()}
        result = super().union_schema({"type": "union", "choices": list(choices.values())})
        return {**result, "required": [tag]} if isinstance(tag, str) else result

    # Containers

    def set_schema(self, schema: Any) -> Schema:
        distinct = self._role.distinct or schema.get("min_length", 0) > 1
        with self._acting_as(_Role(hashed=True, distinct=distinct)):
            items = self.generate_inner(schema.get("items_schema", {"type": "any"}))
        # Unique numbers keep only 15 digits, and Pydantic drops a repeated one anyway.
        unique = distinct or items.get("type") != "number"
        result = {"type": "array", "items": items} | ({"uniqueItems": True} if unique else {})
        self.update_with_validations(result, schema, self.ValidationsMapping.array)
        return result

    frozenset_schema = set_schema

    def dict_schema(self, schema: Any) -> Schema:
        """Pydantic's own constrains only some string keys, and lets any other key through."""
        with self._acting_as(_Role(key=True, distinct=schema.get("min_length", 0) > 1)):
            keys = self.generate_inner(schema.get("keys_schema", {"type": "any"}))
        with self._acting_as(replace(self._role, hashed=False)):
            values = self.generate_inner(schema.get("values_schema", {"type": "any"}))
        result = {"type": "object", "additionalProperties": values or True}
        if keys not in ({}, {"type": "string"}):
            result["propertyNames"] = keys
        self.update_with_validations(result, schema, self.ValidationsMapping.object)
        return result

    frozendict_schema = ordered_dict_schema = counter_schema = dict_schema

    def tuple_schema(self, schema: Any) -> Schema:
        with self._acting_as(replace(self._role, key=False)):
            return super().tuple_schema(schema)

    def field_is_present(self, field: Any) -> bool:
        return field.get("init", True) is not False

    def _named_required_fields_schema(self, fields: Sequence[tuple[str, bool, Any]]) -> Schema:
        """As Pydantic's, but an `AliasPath` is followed, and a field has just one place."""
        result: Schema = {"type": "object", "properties": {}}
        unused: list[aliases.Path] = []
        for name, required, field in fields:
            path, *others = aliases.paths_of(name, field, self._config)
            try:
                schema = self.generate_inner(field)
            except PydanticOmit:
                continue
            except PydanticInvalidForJsonSchema as error:
                step = path[0].replace("~", "~0").replace("/", "~1")
                vars(error)["pointer"] = f"/properties/{step}{getattr(error, 'pointer', '')}"
                raise
            schema = schema | validators.annotation(field, self._core_definitions)
            aliases.place(result, path, schema, required or self._role.distinct)
            unused += others
        for path in unused:
            result["properties"].setdefault(path[0], False)
        return result

    def model_fields_schema(self, schema: Any) -> Schema:
        result = super().model_fields_schema(schema)
        if "extras_keys_schema" in schema:
            with self._acting_as(_Role(key=True)):
                keys = self.generate_inner(schema["extras_keys_schema"])
            result["propertyNames"] = {"anyOf": [{"enum": list(result["properties"])}, keys]}
        return result


def _validates(validator: SchemaValidator, value: Any) -> bool:
    try:
        validator.validate_json(json.dumps(value, allow_nan=False))
    except ValueError:
        return False
    return True
