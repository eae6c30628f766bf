"""A circuit as a layered graph. Graphviz places the nodes and routes the edges."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

import probekit as pk
from probekit_circuits.edges import names_in, ranked
from probekit_circuits.names import Head, Part

_SIZES = 10, 25, 50, 100, 200
_READS = {"q": "query", "k": "key", "v": "value", None: "MLP or logits"}
_VALUES = {None: "the source's value", "zero": "the value zero", "mean": "its mean value"}
_COLOURS = "#d9631e", "#23865f", "#7d5bb5", "#7a8594"
_FIELDS = {name: name for name in ("sender", "receiver", "into")}
_FIELDS |= {"score": "edge score", "rank": "rank"}
_POINTS_AN_INCH, _SAMPLES = 72, (0.25, 0.5, 0.75, 1)


class CircuitGraph(pk.Analysis):
    """Draw the best edges of `edge_attribution`, and say which of some known heads they touch."""

    scores: str = "edges"
    """The name of the artifact that holds the scores."""
    where: dict[str, Any] = {}
    """Where cells differ in that artifact, the `stage`, `arm`, `seed` or axes of the one to draw."""
    sizes: Annotated[pk.Many[Annotated[int, Field(ge=1, le=500)]], Field(min_length=1)] = _SIZES
    """The numbers of edges that the reader can choose from."""
    known: dict[str, pk.Many[Head]] = {}
    """Heads that others have found, by their role: `{name mover: [a9.h9, a9.h6]}`."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        import pandas as pd

        artifact = result.artifact(self.scores, **self.where)
        yield draw_circuit(artifact, self.sizes, self.known)
        if not self.known:
            return
        first: dict[str, int] = {}
        for rank, (sender, receiver, _) in enumerate(ranked(artifact), 1):
            for name in (sender, _node(artifact, receiver)):
                first.setdefault(name, rank)
        most = min(max(self.sizes), int(artifact["exists"].sum()))
        heads = [(role, head) for role, members in self.known.items() for head in members]
        if absent := [head for _, head in heads if head not in first]:
            raise pk.InputError(f"The model has no head {absent[0]}.")
        found = {head for _, head in heads if first[head] <= most}
        missed = list(dict.fromkeys(head for _, head in heads if head not in found))
        others = sum(".h" in name and rank <= most for name, rank in first.items()) - len(found)
        yield pk.Verdict(
            f"Known heads among the best {most} edges",
            f"{len(found)} of {len(found) + len(missed)} found",
            f"Missed: {', '.join(missed) or 'none'}. These edges also touch {others} other heads.",
        )
        table = [[role, head, head in found, first[head]] for role, head in heads]
        columns = ["role", "head", "found", "rank of its best edge"]
        yield pk.Table("Known heads", pd.DataFrame(table, columns=columns))


def draw_circuit(
    scores: pk.Artifact, sizes: Sequence[int] = _SIZES, known: Mapping[str, Sequence[str]] = {}
) -> pk.Charts:
    """The best edges of `scores`, for each of `sizes`. It shows itself in a notebook."""
    edges = ranked(scores, max(sizes))
    roles = {head: role for role, heads in known.items() for head in heads}
    counts = sorted({min(size, len(edges)) for size in sizes})
    value = _VALUES[scores.about.get("method")]
    caption = (
        f"The best of the model's {int(scores['exists'].sum()):,} edges. "
        "Information flows upward. A thicker edge has a larger score. Giving a solid edge "
        f"{value} lowers {scores.about['metric']}, and a dashed one raises it."
    )
    if known:
        caption += " Shaded heads are known ones."
    charts = {str(count): _chart(scores, edges[:count], roles) for count in counts}
    start = str(counts[(len(counts) - 1) // 2])
    return pk.Charts("The circuit", "Edges", charts, caption, start, _FIELDS, ("sender", "_to"))


def _node(scores: pk.Artifact, receiver: str) -> str:
    """A key/value head that several heads share is a node of its own."""
    part, (senders, receivers) = Part.of(receiver), names_in(scores)
    if part.role in ("k", "v"):
        prefix = f"a{part.layer}.h"
        shared = sum(name.startswith(prefix) and name.endswith("<k>") for name in receivers)
        if shared < sum(name.startswith(prefix) for name in senders):
            return f"a{part.layer}.kv{part.head}"
    return receiver.partition("<")[0]


def _level(node: str) -> float:
    if node in ("input", "logits"):
        return -1 if node == "input" else float("inf")
    part = Part.of(node.replace("kv", "h"))
    return 2 * part.layer + (part.kind == "mlp")


def _laid_out(edges: Sequence[tuple[str, str]]) -> Any:
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, strict=False, ranksep=0.22, nodesep=0.14, nslimit=4)
    graph.node_attr.update(shape="box", width=0.72, height=0.26, fixedsize=True, label="")
    for number, (sender, receiver) in enumerate(edges):
        graph.add_edge(sender, receiver, key=str(number), dir="none")
    levels: dict[float, list[str]] = {}
    for node in sorted(graph.nodes(), key=_level):
        levels.setdefault(_level(node), []).append(node)
    for nodes in levels.values():
        graph.add_subgraph(nodes, rank="same")
    for lower, upper in pairwise(levels.values()):
        graph.add_edge(lower[0], upper[0], key="order", style="invis", weight=0)
    graph.layout("dot")
    return graph


def _points(written: str) -> list[complex]:
    return [complex(*map(float, point.split(","))) for point in written.split()]


def _curve(controls: Sequence[complex]) -> Iterator[complex]:
    """Points along Graphviz's chain of cubic Bézier curves."""
    yield controls[0]
    for start in range(0, len(controls) - 3, 3):
        a, b, c, d = controls[start : start + 4]
        for t in _SAMPLES:
            yield (1 - t) ** 3 * a + 3 * (1 - t) * t * ((1 - t) * b + t * c) + t**3 * d


def _chart(
    scores: pk.Artifact, edges: Sequence[tuple[str, str, float]], roles: Mapping[str, str]
) -> Any:
    import altair as alt
    import pandas as pd

    ends = [(sender, _node(scores, receiver)) for sender, receiver, _ in edges]
    graph, lines = _laid_out(ends), []
    largest = max(abs(score) for _, _, score in edges) or 1
    for number, (sender, receiver, score) in enumerate(edges):
        about = {"sender": sender, "receiver": receiver, "score": score, "rank": number + 1}
        about |= {"into": _READS[Part.of(receiver).role], "_raises": score > 0}
        about["_to"] = ends[number][1]
        about["_thickness"] = 1 + 4.6 * (abs(score) / largest) ** 0.7
        route = _curve(_points(graph.get_edge(*ends[number], str(number)).attr["pos"]))
        lines += [about | {"_x": p.real, "_y": p.imag, "_point": n} for n, p in enumerate(route)]
    places = {str(node): _points(node.attr["pos"])[0] for node in graph.nodes()}
    nodes = pd.DataFrame(
        {"node": name, "_to": name, "_x": at.real, "_y": at.imag, "role": roles.get(name, "")}
        for name, at in places.items()
    )
    width, height = map(float, graph.graph_attr["bb"].split(",")[2:])
    x = alt.X("_x:Q", axis=None, scale=alt.Scale(domain=[0, width], nice=False))
    y = alt.Y("_y:Q", axis=None, scale=alt.Scale(domain=[height, 0], nice=False))
    colour = alt.Scale(domain=list(_READS.values()), range=list(_COLOURS))
    legend = alt.Legend(title="Edge into", orient="top", titleOrient="left", symbolOpacity=1)
    routes = alt.Chart(pd.DataFrame(lines)).mark_line(opacity=0.8, interpolate="catmull-rom")
    dashes = alt.Scale(domain=[False, True], range=[[1, 0], [6, 3]])
    routes = routes.encode(x, y, detail="rank:N", order="_point:Q").encode(
        alt.Color("into:N", scale=colour, legend=legend),
        alt.StrokeWidth("_thickness:Q", scale=None),
        alt.StrokeDash("_raises:N", scale=dashes, legend=None),
    )
    base = alt.Chart(nodes).encode(x, y, tooltip=[alt.Tooltip("node:N", title="part"), "role:N"])
    size = {"width": 0.72 * _POINTS_AN_INCH, "height": 0.26 * _POINTS_AN_INCH}
    boxes = base.mark_rect(cornerRadius=4, stroke="#5b6675", strokeWidth=0.8, **size).encode(
        fill=alt.condition("datum.role", alt.value("#fbdcb9"), alt.value("#f1f4f8"))
    )
    labels = base.mark_text(fontSize=11, color="#101820").encode(text="node:N")
    return alt.layer(routes, boxes, labels, width=width, height=height)
