"""Charts, tables and the one-file HTML page that holds them. No script, and nothing fetched."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

_WIDTH, _HEIGHT = 560, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 544, 10, 208  # the plot's edges
_BAR_LEFT, _BAR_WIDTH, _BAR_PITCH = 140, 340, 26
# Green comes last, since it would read as a verdict.
_COLOURS = ("#2f6fde", "#e07b1a", "#b04fc4", "#7b8794", "#a88a00", "#1a9a6c")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 1180px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.15rem; margin-top: 2rem; }
pre { padding: .8rem; background: #8881; overflow-x: auto; font-size: .8rem; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .9rem; text-align: right; border-bottom: 1px solid #8884; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
td { white-space: nowrap; }
.text, td:first-child { text-align: left; white-space: normal; }
figure { display: inline-block; vertical-align: top; width: 560px; max-width: 100%; margin: 1rem 1rem 0 0; }
figcaption span { margin-left: .8rem; font-size: .8rem; white-space: nowrap; }
svg text { font-size: 11px; fill: currentColor; opacity: .75; }
"""


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]  # one that is not finite is left out
    style: Literal["line", "steps", "dots"] = "line"


def chart(
    title: str, series: Sequence[Series], *, x_label: str, y_label: str, target: float | None = None
) -> str:
    """Both axes start at 0. `target` is drawn as a dashed level."""
    drawn = [[point for point in each.points if all(map(math.isfinite, point))] for each in series]
    x_ticks = _ticks(max((x for points in drawn for x, _ in points), default=0))
    y_ticks = _ticks(max([target or 0, *(y for points in drawn for _, y in points)]))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = x / x_ticks[-1], y / y_ticks[-1]
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(_BOTTOM - up * (_BOTTOM - _TOP), 1)

    parts, legend = list(_axes(x_ticks, y_ticks, x_label, y_label)), []
    for index, (each, points) in enumerate(zip(series, drawn, strict=True)):
        colour = _COLOURS[index % len(_COLOURS)]
        parts.append(_mark(each.style, [place(*point) for point in points], colour))
        if len(series) > 1:
            legend.append(f'<span style="color:{colour}">■ {escape(each.name)}</span>')
    if target is not None:
        parts.append(
            f'<path d="M{_LEFT} {place(0, target)[1]}H{_RIGHT}" stroke="#d33" stroke-dasharray="5 4"/>'
        )
        legend.append('<span style="color:#d33">┅ target</span>')
    return (
        f"<figure><figcaption><b>{escape(title)}</b> {' '.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
        "</figure>"
    )


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """The first `text_columns` are aligned to the left."""

    def row(tag: str, cells: Sequence[object]) -> str:
        tags = (tag + ' class="text"' * (0 < index < text_columns) for index in range(len(cells)))
        html = (f"<{start}>{escape(str(cell))}</{tag}>" for start, cell in zip(tags, cells, strict=True))
        return f"<tr>{''.join(html)}</tr>"

    return f"<table>{row('th', heading)}{''.join(row('td', cells) for cells in rows)}</table>"


def bars(title: str, values: Mapping[str, float], unit: str) -> str:
    """A labelled horizontal bar for each value."""
    scale, parts = _BAR_WIDTH / (max(values.values(), default=0) or 1), []
    for index, (name, value) in enumerate(values.items()):
        top, end = index * _BAR_PITCH + 8, round(_BAR_LEFT + value * scale, 1)
        parts += [
            f'<text x="{_BAR_LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(name)}</text>',
            f'<path d="M{_BAR_LEFT} {top + 10}H{end}" stroke="{_COLOURS[0]}" stroke-width="18"/>',
            f'<text x="{end + 6}" y="{top + 14}">{value:,.{int(value < 10)}f} {escape(unit)}</text>',
        ]
    return (
        f"<figure><figcaption><b>{escape(title)}</b></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {len(values) * _BAR_PITCH + 16}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def subheading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def page(title: str, *blocks: str) -> str:
    """`blocks` come from the functions above. Write the result as UTF-8."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>\n"
        + "\n".join(blocks)
        + "\n</html>\n"
    )


def _ticks(greatest: float) -> list[float]:
    """Up to six round numbers, from 0 to at least `greatest`."""
    greatest = greatest if greatest > 0 else 1
    power = 10.0 ** math.floor(math.log10(greatest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= greatest * (1 - 1e-9))
    return [step * index for index in range(math.ceil(greatest / step - 1e-9) + 1)]


def _axes(x_ticks: list[float], y_ticks: list[float], x_label: str, y_label: str) -> Iterator[str]:
    for tick in y_ticks:
        y = round(_BOTTOM - tick / y_ticks[-1] * (_BOTTOM - _TOP), 1)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#8884"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{_short(tick)}</text>'
    for tick in x_ticks:
        x = round(_LEFT + tick / x_ticks[-1] * (_RIGHT - _LEFT), 1)
        yield f'<text x="{x}" y="{_BOTTOM + 16}" text-anchor="middle">{_short(tick)}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(x_label)}</text>'
    turned = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield f'<text transform="{turned}" text-anchor="middle">{escape(y_label)}</text>'


def _short(number: float) -> str:
    if number >= 1e6:
        return f"{number / 1e6:g}M"
    return f"{number / 1e3:g}k" if number >= 1e4 else f"{number:g}"


def _mark(style: str, points: list[tuple[float, float]], colour: str) -> str:
    if style == "dots" or len(points) == 1:  # a dot is a line of no length with round ends
        path = "".join(f"M{x} {y}h0" for x, y in dict.fromkeys(points))
        return f'<path d="{path}" stroke="{colour}" stroke-width="5" stroke-linecap="round" opacity=".7"/>'
    onward = "H{}V{}" if style == "steps" else "L{} {}"
    path = "".join((onward if index else "M{} {}").format(*point) for index, point in enumerate(points))
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.8" stroke-linejoin="round"/>'
