"""Arranges the OpenAPI document for a page that loads nothing from elsewhere."""

import json
from collections import defaultdict
from typing import Any

Schema = dict[str, Any]


def _type_text(schema: Schema) -> str:
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(map(_type_text, schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(map(str, schema["enum"]))
    if schema.get("type") == "array":
        return f"list of {_type_text(schema.get('items', {}))}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"map of {_type_text(values)}"
    return "file" if schema.get("format") == "binary" else str(schema.get("type", "any"))


def _field(name: str, schema: Schema, *, required: bool, description: str = "") -> dict[str, Any]:
    return {
        "name": name,
        "type": _type_text(schema),
        "required": required,
        "description": description or schema.get("description", ""),
    }


def _bodies(content: Schema) -> list[tuple[str, str]]:
    """Lists a route's bodies by media type. A form has no named schema, so its fields stand for one."""
    schemas = {media: body.get("schema", {}) for media, body in content.items()}
    return [(media, ", ".join(schema.get("properties", ())) or _type_text(schema)) for media, schema in schemas.items()]


def describe_api(document: Schema) -> dict[str, Any]:
    groups = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            answers = {status: answer for status, answer in operation["responses"].items() if status.startswith("2")}
            groups[operation["tags"][0]].append(
                {
                    "method": method.upper(),
                    "path": path,
                    "summary": operation["summary"].capitalize(),
                    "description": operation.get("description", ""),
                    "parameters": [
                        _field(
                            each["name"],
                            each["schema"],
                            required=each["required"],
                            description=each.get("description", ""),
                        )
                        for each in operation.get("parameters", ())
                        if each["in"] != "path"
                    ],
                    "bodies": _bodies(operation.get("requestBody", {}).get("content", {})),
                    "answers": {status: _bodies(answer.get("content", {})) for status, answer in answers.items()},
                }
            )
    schemas = {
        name: {
            "description": schema.get("description", ""),
            "fields": [
                _field(field, each, required=field in schema.get("required", ()))
                for field, each in schema.get("properties", {}).items()
            ],
            "examples": [json.dumps(example, indent=2) for example in schema.get("examples", ())],
        }
        for name, schema in document["components"]["schemas"].items()
    }
    return {
        "groups": dict(sorted(groups.items(), key=lambda group: (group[0] == "work", group[0] != "builds"))),
        "schemas": schemas,
    }
