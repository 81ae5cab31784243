"""Graphs as text."""

from mpipar._ir.graph import Graph, Value


def graph_text(graph: Graph) -> str:
    """A line for each input and each node, with the graphs that a node holds indented below it."""
    names = {value: f"%{index}" for index, value in enumerate(graph.inputs)}

    def shown(value: Value) -> str:
        return names.get(value) or (str(value.data) if value.is_constant else f"<{value.type}>")

    lines = [f"{names[value]}: {value.type}" for value in graph.inputs]
    for node in graph.nodes:
        names.update({value: f"%{len(names) + value.index}" for value in node.results})
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.results)
        params = [f"{key}={item}" for key, item in node.op.params.items() if key != "bodies" and not callable(item)]
        lines.append(f"{results} = {node.op.name}({', '.join([*map(shown, node.inputs), *params])})")
        lines += [f"    {line}" for body in node.op.params.get("bodies", ()) for line in graph_text(body).splitlines()]
    return "\n".join([*lines, f"return {', '.join(map(shown, graph.outputs))}"])
