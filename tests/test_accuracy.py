"""The accuracy benchmark's labels and judge."""

import json

import jsonschema

from benchmarks.accuracy.items import load_items, load_meaning_items

ITEMS = load_items()


def free_strings(value, schema):
    if isinstance(value, dict):
        return [
            text
            for key, member in schema["properties"].items()
            for text in free_strings(value[key], member)
        ]
    return [value] if isinstance(value, str) and "type" in schema else []


def test_each_label_is_valid_and_its_strings_are_in_the_text():
    assert len({item.text for item in ITEMS}) == len(ITEMS) >= 200
    for item in ITEMS:
        if item.schema:
            branches = item.schema.get("anyOf", [item.schema])
            (schema,) = (
                each
                for each in branches
                if jsonschema.Draft202012Validator(each).is_valid(item.expected)
            )
            assert all(text in item.text for text in free_strings(item.expected, schema))
        output = json.dumps(item.expected) if item.schema else item.expected
        assert all(right for _, right in item.marks(output))


def test_the_judge_forgives_form_and_not_content():
    def rights(output):
        return [right for _, right in ITEMS[0].marks(output)]

    assert all(rights('Here: ```{"ship": "marigold", "port": "Oban", "passengers": "41"}```'))
    assert not any(rights('{"ship": "Oban", "port": null, "passengers": 4, "email": "null"}'))
    assert not any(rights('{"ship": "Marigold", '))


def test_the_second_set_is_labelled_validly_and_judged_by_parsed_values():
    items = load_meaning_items()
    for item in items:
        output = json.dumps(item.expected)
        assert all(right for _, right in item.marks(output))
        if item.model:
            item.model.model_validate_json(output)
        else:
            jsonschema.validate(item.expected, item.schema, jsonschema.Draft202012Validator)
    shop = next(item for item in items if item.expected == {"opens": "06:30", "closes": "14:00"})
    marks = shop.marks('{"opens": "06:30:00", "closes": "14:00:00Z"}')
    assert [right for _, right in marks] == [True, False]
