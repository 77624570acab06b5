"""Where in an object Pydantic looks for each field."""

from typing import Any

from structgen.schema.pydantic.constraints import Core
from structgen.schema.pydantic.patterns import Schema

Path = list[Any]  # keys and indices


def paths_of(name: str, field: Core, config: Any) -> list[Path]:
    """Every place that is tried. The first is the one that we generate."""
    alias = field.get("validation_alias")
    if alias is None or config.validate_by_alias is False:
        return [[name]]
    if isinstance(alias, str):
        paths = [[alias]]
    else:
        paths = list(alias) if isinstance(alias[0], list) else [alias]
    if config.validate_by_name or config.populate_by_name:
        paths.append([name])
    return sorted(paths, key=lambda path: len(path) > 1)


def place(container: Schema, path: Path, schema: Schema, required: bool) -> None:
    """Put the schema at the path inside the container, beside those that are there already."""
    step, *rest = path
    if isinstance(step, str):
        container.setdefault("type", "object")
        target = container.setdefault("properties", {}).setdefault(step, {})
        if required and step not in container.setdefault("required", []):
            container["required"].append(step)
    else:
        container.setdefault("type", "array")
        items = container.setdefault("prefixItems", [])
        items += [{} for _ in range(max(step + 1, -step) - len(items))]
        target = items[step]
        container["maxItems"] = len(items)
        if required or step < 0:
            container["minItems"] = len(items)
    if rest:
        place(target, rest, schema, required)
    elif target:
        target["allOf"] = [*target.get("allOf", []), schema]
    else:
        target.update(schema)
