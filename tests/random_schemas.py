"""Seeded schemas and documents over a few names and values, so that they often meet."""

NAMES = ["a", "b", "ab", "x-a"]
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 10, 1.5, 0.25, "", "a", "b", "ab", "aaa", "é", "x-1"]
PATTERNS = ["^a", "b$", "^[ab]$", "^a*$", "a", "^x-", "^(?!a).", "^.{2}$", "[0-9]", "(?<=a)b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def document(rng, depth=2):
    kind = rng.random()
    if depth == 0 or kind < 0.4:
        return rng.choice(SCALARS)
    if kind < 0.65:
        return [document(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {name: document(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(4))}


def schema(rng, depth=3, *, keywords=None, below_root=False):
    """`keywords` are put at the top, beside some chosen at random."""
    if not keywords and rng.random() < 0.08:
        return rng.random() < 0.7
    if below_root and rng.random() < 0.06:
        return {"$ref": "#"}

    def here():
        return schema(rng, depth - 1)

    def inside():
        return schema(rng, depth - 1, below_root=True)

    def some(items, most=2):
        return rng.sample(items, rng.randint(1, most))

    def several(make):
        return [make() for _ in range(rng.randint(1, 3))]

    flat = {
        "type": lambda: rng.choice([rng.choice(TYPES), some(TYPES, 3)]),
        "enum": lambda: several(lambda: document(rng, 1)),
        "const": lambda: document(rng, 1),
        "minimum": lambda: rng.choice([0, 1, 1.5, -1]),
        "maximum": lambda: rng.choice([0, 2, 2.5, 10]),
        "exclusiveMinimum": lambda: rng.choice([0, 1]),
        "exclusiveMaximum": lambda: rng.choice([1.5, 3]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: some(NAMES),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES)},
        **{
            f"{end}{what}": lambda: rng.randrange(4)
            for end in ("min", "max")
            for what in ("Length", "Items", "Properties", "Contains")
        },
    }
    nested = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: several(here)),
        **dict.fromkeys(["not", "if", "then", "else", "propertyNames"], here),
        **dict.fromkeys(["items", "contains", "additionalProperties"], inside),
        **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], inside),
        "prefixItems": lambda: several(inside),
        "properties": lambda: {name: inside() for name in some(NAMES, 3)},
        "patternProperties": lambda: {pattern: inside() for pattern in some(PATTERNS)},
        "dependentSchemas": lambda: {rng.choice(NAMES): here()},
    }
    chosen = [*(keywords or ()), *some([*flat, "type", "type", "required"])]
    if depth > 0:
        chosen += rng.sample([*nested, "properties", "properties"], rng.randrange(3))
    if "if" in chosen:
        chosen += some(["then", "else"])
    made = {keyword: (flat | nested)[keyword]() for keyword in chosen}
    if "enum" in made and "type" in made:
        made["enum"].append([])  # or, beside "array", it would be taken for the items' values
    return made
