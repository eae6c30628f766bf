"""`set`: replacing the value at a dotted path. The tree that is given stays as it was."""

from typing import Any

from probekit.ground.errors import InputError, suggest
from probekit.recipe.knobs import is_turn
from probekit.recipe.tree import Items, Map, Node, RecipeError, located
from probekit.runner.building import name_all

_PLUGIN_LISTS = ("interventions", "probes", "optimizers", "analyses")
_NAMED = ("", "arms", "stages", "axes")  # a misspelt name under these must not make a new entry


def replaced(root: Map, path: str, value: Any, place: str) -> Map:
    """A member of a list is reached by its index, its `id` or its `use`."""
    if not all(path.split(".")):
        raise RecipeError(place, f'"{path}" is not a dotted path, such as model.layers.')
    with located(place):
        return _set(root, path.split("."), "", value, place)


def _set(node: Any, parts: list[str], above: str, value: Any, place: str) -> Any:
    if isinstance(node, str) or node is None:  # a bare name is a plugin with its defaults
        node = Map({"use": node} if node else {}, place)
    swept = isinstance(node, Map) and "sweep" in node and above != "set"
    if not isinstance(node, Node) or (swept and parts[0] not in ("sweep", "as")):
        raise InputError(f'"{above}" has no parts to set. Replace it whole.')
    key, rest = _index(node, parts, above) if isinstance(node, Items) else _key(node, parts, above)
    node = node.copy()
    if not rest:
        node[key], node.places[key] = value, place
        return node
    is_new = isinstance(node, Map) and key not in node and (above, key) != ("", "added")
    if is_new and (above in _NAMED or key in _PLUGIN_LISTS):
        raise InputError(f'There is no "{key}" in {above or "the recipe"}. {suggest(key, node)}')
    child = node[key] if isinstance(node, Items) else node.get(key)
    if key in _PLUGIN_LISTS and not (isinstance(child, Map) and "sweep" in child):
        child = node.listed(key)
    # The name of an arm or a stage says nothing about what lies under it.
    label = f"{above}.{key}" if above in _NAMED[1:] else str(key)
    node[key] = _set(child, rest, label, value, place)
    node.places.setdefault(key, place)
    return node


def _key(node: Map, parts: list[str], above: str) -> tuple[Any, list[str]]:
    """Keys may hold dots themselves, as those under an arm's `set` do."""
    for length in range(len(parts), 0, -1):
        if (key := ".".join(parts[:length])) in node:
            return key, parts[length:]
    return (".".join(parts), []) if above == "set" else (parts[0], parts[1:])


def _index(node: Items, parts: list[str], above: str) -> tuple[Any, list[str]]:
    names = name_all([_identity(item) for item in node])
    if parts[0] in names:
        return names.index(parts[0]), parts[1:]
    if parts[0].isdecimal() and int(parts[0]) < len(node):
        return int(parts[0]), parts[1:]
    known = names if above in _PLUGIN_LISTS else range(len(node))
    raise InputError(f'There is no "{parts[0]}" in {above}. {suggest(parts[0], known)}')


def _identity(item: Any) -> tuple[str | None, str]:
    if is_turn(item):
        return None, "turn"
    if isinstance(item, Map):
        stated = item.get("id")
        return stated if isinstance(stated, str) else None, str(item.get("use")).rpartition(":")[2]
    return getattr(item, "id", None), str(getattr(item, "use", item)).rpartition(":")[2]
