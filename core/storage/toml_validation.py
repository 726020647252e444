"""Normalization of handwritten TOML tables, and user-facing validation messages."""

import re
from typing import Any

import msgspec
from msgspec import inspect
from rapidfuzz import process

_LIST_SEPARATOR_PATTERN = re.compile(r"[,;\n，、]")


def normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with snake_case keys: `Review-Folder` becomes `review_folder`.

    A key that would collide with another keeps its spelling, so that validation rejects it.
    """
    normalized: dict[str, Any] = {}
    for key in sorted(table, key=lambda key: key != _normalize_key(key)):
        normalized[key if _normalize_key(key) in normalized else _normalize_key(key)] = table[key]
    return normalized


def normalize_table(table: dict[str, Any], struct_type: type[msgspec.Struct]) -> dict[str, Any]:
    """Return `table` with its values coerced to the field types, where that is unambiguous.

    Empty string fields are dropped, so that they take their defaults.
    """
    field_types = _get_field_types(struct_type)
    normalized = {
        key: _normalize_value(value, field_types.get(key)) for key, value in table.items()
    }
    return {
        key: value
        for key, value in normalized.items()
        if value != "" or field_types.get(key) != inspect.StrType()
    }


def describe_validation_error(
    error: msgspec.ValidationError, struct_type: type[msgspec.Struct]
) -> str:
    """Return a clause that names the invalid key and its expected type or spelling."""
    field_types = _get_field_types(struct_type)
    field_match = re.search(r" - at `\$\.(\w+)[^`]*`$", str(error))
    unknown_match = re.fullmatch(r"(?s)Object contains unknown field `(.*)`", str(error))
    if field_match and field_match[1] in field_types and "field `" not in str(error):
        return f"`{field_match[1]}` must be {_describe_type(field_types[field_match[1]])}"
    if field_match or not unknown_match:
        return str(error)
    if _normalize_key(unknown_match[1]) in field_types:
        return f"`{_normalize_key(unknown_match[1])}` is given twice"
    closest = process.extractOne(unknown_match[1], list(field_types), score_cutoff=75)
    hint = f"did you mean `{closest[0]}`?" if closest else f"there are: {', '.join(field_types)}"
    return f"there is no setting called `{unknown_match[1]}` ({hint})"


def _normalize_key(key: str) -> str:
    return re.sub(r"[ -]", "_", key.lower())


def _get_field_types(struct_type: type[msgspec.Struct]) -> dict[str, inspect.Type]:
    type_info = inspect.type_info(struct_type)
    assert isinstance(type_info, inspect.StructType)
    return {field.name: field.type for field in type_info.fields}


def _normalize_value(value: Any, field_type: inspect.Type | None) -> Any:
    match field_type, value:
        case inspect.StrType(), str():
            return value.strip()
        case inspect.LiteralType() | inspect.BoolType(), str():
            return value.strip().lower()
        # A string with a separator could be one name or several, so validation rejects it.
        case inspect.VarTupleType(), str() if not _LIST_SEPARATOR_PATTERN.search(value):
            return _normalize_value([value], field_type)
        case inspect.VarTupleType(item_type=item_type), list():
            return [
                normalized
                for entry in value
                if (normalized := _normalize_value(entry, item_type)) != ""
            ]
        case inspect.DictType(value_type=item_type), dict():
            return {key: _normalize_value(entry, item_type) for key, entry in value.items()}
    return value


def _describe_type(field_type: inspect.Type) -> str:
    match field_type:
        case inspect.FloatType(gt=low, lt=high) if low is not None and high is not None:
            return f"a number between {low:g} and {high:g}, written like {(low + high) / 2:g}"
        case inspect.FloatType() | inspect.IntType():
            return "a number"
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType(values=values):
            return f"one of: {', '.join(map(str, values))}"
        case inspect.VarTupleType():
            return 'a list, written like ["one", "another"]'
        case inspect.DictType(value_type=item_type):
            return f"the last section of the file, where each entry is {_describe_type(item_type)}"
    return "one piece of text in quotes"
