"""A plan as one HTML page that loads nothing and runs no script. It is built as a tree, so names stay text."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from mpipar._compiler.simulate import Span
from mpipar._report.blocks import cells_of, holders
from mpipar._report.overview import Overview, traffic_rows
from mpipar._report.text import byte_size, duration
from mpipar._sharding.grid import WORLD_AXIS, Grid
from mpipar._sharding.layout import TensorType

_LEGEND = {
    "forward": "forward",
    "backward": "backward",
    "weights": "weight gradients",
    "compute": "compute outside micro-batches",
    "transfer": "transfer",
    "wait": "waiting",
}
_MAX_RANKS_DRAWN = 256
_OPEN_LAYOUTS = 8


def page(overview: Overview, inputs: Sequence[TensorType]) -> str:
    """The page of a call that reads tensors of these types."""
    size = overview.compilation.world_size
    title = f"Plan for {size} rank{'s' * (size > 1)}"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        _tag("title", title),
        _tag("style", Path(__file__).with_name("page.css").read_text()),
    )
    steps = [step for _, step in overview.compilation.events]
    grids = dict.fromkeys([*(type.layout.grid for type in inputs), *(step.grid for step in steps)])
    meshes = [grid for grid in grids if grid.names != (WORLD_AXIS,)] or grids
    traffic = _table(traffic_rows(overview.traffic), "traffic") if overview.traffic else _tag("p", "None.")
    body = _tag(
        "body",
        _tag("h1", title),
        _figures(overview),
        _section("Schedule", "One call, from estimated costs. Point at a bar for its line.", *_schedule(overview)),
        _section("Meshes", "Where each rank stands.", _tag("div", *map(_mesh, meshes), class_="cards")),
        _section("Blocks", "Who holds which block of the arguments and the state, largest first.", *_layouts(inputs)),
        _section("Memory", "What the tensors of each rank take.", _table(overview.memory_rows(), "memory")),
        _section("Collectives", "Bytes are for one of them, on the rank that receives the most.", traffic),
    )
    return f"<!doctype html>\n{tostring(_tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _tag(tag: str, /, *children: Element | str, **attributes: str) -> Element:
    element = Element(tag, {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = child
        else:
            element.text = child
    return element


def _section(title: str, note: str, *content: Element) -> Element:
    return _tag("section", _tag("h2", title, _tag("small", note)), *content, id=title.lower())


def _table(rows: list[list[str]], kind: str) -> Element:
    lines = (_tag("tr", *(_tag("td" if number else "th", cell) for cell in row)) for number, row in enumerate(rows))
    return _tag("div", _tag("table", *lines, class_=f"list {kind}"), class_="wide")


def _figures(overview: Overview) -> Element:
    simulation = overview.simulation
    figures = {
        "peak memory of a rank": byte_size(max(rank.peak_bytes for rank in simulation.ranks)),
        "collectives": str(sum(entry.times for entry in overview.traffic)),
        "estimated for a call": duration(simulation.duration),
        "of it idle, on average": f"{sum(rank.idle_share for rank in simulation.ranks) / len(simulation.ranks):.0%}",
    }
    return _tag("div", *(_tag("div", _tag("b", value), label) for label, value in figures.items()), class_="figures")


def _schedule(overview: Overview) -> Iterator[Element]:
    total = overview.simulation.duration or 1.0
    groups = overview.alike(lambda timeline: tuple(timeline.spans))
    rows, used = [], set()
    for spans, ranks in groups.items():
        bars = [_bar(list(run), total) for _, run in itertools.groupby(_lane_order(spans, total), _stretch)]
        used |= {bar.get("class") for bar in bars}
        rows += [_tag("div", holders(ranks), class_="who"), _tag("div", *bars, class_="lane")]
    ticks = (_tag("span", duration(total * quarter / 4) if quarter else "0") for quarter in range(5))
    yield _tag("div", *rows, _tag("div"), _tag("div", *ticks, class_="ticks"), class_="timeline")
    keys = (_tag("span", _tag("i", class_=colour), text) for colour, text in _LEGEND.items() if colour in used)
    yield _tag("p", *keys, class_="legend")


def _lane_order(spans: Iterable[Span], total: float) -> list[Span]:
    """Without the waits that are too short to see, which would only break the bars up."""
    seen = (span for span in spans if span.state != "wait" or span.stop - span.start > total / 500)
    return sorted(seen, key=lambda span: (span.state == "transfer", span.start))


def _stretch(span: Span) -> object:
    """Neighbouring kernels of one pass over one micro-batch make one bar."""
    return (span.work.phase == "forward", span.work.micro_batch) if span.state == "compute" else id(span)


def _colour(span: Span) -> str:
    return span.work.phase or "compute" if span.state == "compute" else span.state


def _bar(spans: list[Span], total: float) -> Element:
    first = next((span for span in spans if span.work.phase == "backward"), spans[0])
    start, stop = spans[0].start, spans[-1].stop
    longest = max(spans, key=lambda span: span.stop - span.start).work
    what = f"{len(spans)} kernels, the longest {longest.name}" if len(spans) > 1 else longest.name
    piece = "" if first.work.micro_batch is None else str(first.work.micro_batch)
    tip = f"{_LEGEND[_colour(first)]}{piece and ', micro-batch ' + piece}: {what}, {duration(stop - start)}"
    label = piece if first.state == "compute" and stop - start > total / 90 else ""
    place = f"left:{start / total:.3%};width:{(stop - start) / total:.3%}"
    return _tag("i", label, class_=_colour(first), style=place, title=f"{tip}\n{longest.where}")


def _mesh(grid: Grid) -> Element:
    *down, across = grid.names
    width = min(grid.shape[-1], 16)
    rows = [_tag("tr", _tag("th"), *(_tag("th", f"{across} {index}") for index in range(width)))]
    for row in grid.array.reshape(-1, grid.shape[-1]).tolist()[: _MAX_RANKS_DRAWN // 16]:
        label = ", ".join(f"{name} {index}" for name, index in zip(down, grid.coordinate(row[0]) or ()))
        rows.append(_tag("tr", _tag("th", label), *(_tag("td", str(rank)) for rank in row[:width])))
    drawn = (len(rows) - 1) * width
    caption = _tag("figcaption", str(grid), _tag("small", f"{drawn} of its ranks" if drawn < grid.size else ""))
    return _tag("figure", caption, _tag("table", *rows, class_="mesh"))


def _layouts(inputs: Sequence[TensorType]) -> Iterator[Element]:
    counts = Counter(type for type in inputs if type.ndim)
    cards = [_layout(type, counts[type]) for type in sorted(counts, key=lambda type: -type.size * counts[type])]
    yield _tag("div", *cards[:_OPEN_LAYOUTS], class_="cards")
    if rest := cards[_OPEN_LAYOUTS:]:
        yield _tag("details", _tag("summary", f"{len(rest)} more"), _tag("div", *rest, class_="cards"))


def _layout(type: TensorType, count: int) -> Element:
    rows = []
    for row in cells_of(type):
        cells = (
            _tag("td", _tag("b", holders(c.ranks)), c.extent, style=f"--hue:{(210 + 47 * c.number) % 360}")
            if c
            else _tag("th", "...")
            for c in row
        )
        rows.append(_tag("tr", *cells))
    note = _tag("small", f"{count} tensor{'s' * (count > 1)}, {byte_size(type.block_bytes)} a block")
    return _tag("figure", _tag("figcaption", str(type), note), _tag("table", *rows, class_="blocks"))
