"""Build ComfyUI's API graphs in Python."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    """A node of a `Graph`. `node[index]` is a link to its output at that index."""

    id: str

    def __getitem__(self, output_index):
        return [self.id, output_index]

    def __str__(self):
        return self.id

    # Otherwise Python would iterate through __getitem__, forever.
    __iter__ = None


class Graph(dict):
    """A graph in API format. The client fills in the default values of omitted widgets."""

    def add_node(self, class_type, /, **inputs):
        """Add a node with these widget values and links, and return its `Node`."""
        node = Node(str(len(self) + 1))
        self[node.id] = {"class_type": class_type, "inputs": inputs}
        return node

    def apply_defaults(self, object_info):
        """Return the dict that the front end would send, with the defaults in `object_info`."""
        return {
            node_id: node
            | {"inputs": _get_default_inputs(object_info[node["class_type"]]) | node["inputs"]}
            for node_id, node in self.items()
        }


def _get_default_inputs(node_info):
    defaults = {}
    for name, (input_type, *rest) in node_info["input"].get("required", {}).items():
        options = rest[0] if rest else {}
        choices = input_type if isinstance(input_type, list) else options.get("options")
        if options.get("forceInput"):
            continue
        if "default" in options:
            defaults[name] = options["default"]
        elif choices:
            defaults[name] = choices[0]
        elif input_type == "STRING":
            defaults[name] = ""
    return defaults
