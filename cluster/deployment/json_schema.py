"""The deployment's JSON Schema, for editors and for Helm. The loader checks more, such as `min` against `max`."""

from typing import Any

from crossfeed.cluster.deployment.schema import Deployment

_BOUNDS_ON_TEXT = ("gt", "ge", "lt", "le", "allow_inf_nan")  # left by pydantic on quantities with a unit


def json_schema() -> dict[str, Any]:
    """Returns a draft 7 schema with no references, so that another schema can embed it."""
    schema = Deployment.model_json_schema()
    definitions = schema.pop("$defs")

    def expand(node: dict[str, Any], default: Any = None) -> dict[str, Any]:
        if reference := node.pop("$ref", None):
            return expand(definitions[reference.rpartition("/")[2]] | node, default)
        node = {
            key: value for key, value in node.items() if key not in ("title", "default", *_BOUNDS_ON_TEXT)
        }
        if "anyOf" in node:
            node["anyOf"] = [expand(dict(choice)) for choice in node["anyOf"]]
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = expand(dict(node[key]))
        if "properties" in node:
            node["type"] = ["object", "null"]  # a section's name with nothing under it
            node["properties"] = {
                name: expand(dict(child), (default or {}).get(name))
                for name, child in node["properties"].items()
            }
        elif default is not None:
            node["default"] = default
        return node

    defaults = Deployment(model="-").model_dump(mode="json", exclude={"model"})
    del schema["required"]  # the model may be named on the command line
    expanded = expand(schema, defaults)
    expanded["properties"]["decode"]["properties"]["context_parallel"]["maximum"] = 1
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Crossfeed deployment",
        **expanded,
    }
