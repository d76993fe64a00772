"""Line plots as inline SVG, which a browser and a notebook both show with no script."""

import math
from collections.abc import Callable, Mapping
from html import escape
from statistics import fmean

_WIDTH = 480
_HEIGHT = 220
# The edges of the area inside the axes.
_LEFT = 64
_RIGHT = 462
_TOP = 12
_BOTTOM = 182
_POINTS = 400
_COLOURS = ("#2f7ed8", "#e07b20")


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round values that span the range."""
    if high - low <= 1e-6 * abs(high):
        low -= abs(low) / 10
        high += abs(high) / 10 or 1
    fifth = (high - low) / 5
    unit = 10 ** math.floor(math.log10(fifth))
    round_step = next(unit * size for size in (1, 2, 5, 10, 20) if unit * size >= fifth)
    step = max(least, round_step)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thinned(values: dict[int, float]) -> list[tuple[float, float]]:
    """Means of neighbouring steps, so that a long run's page stays small."""
    points = sorted(values.items())
    size = math.ceil(len(values) / _POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def plot(
    lines: dict[str, dict[int, float]],
    label: Callable[[float], str] = "{:,.6g}".format,
    colours: Mapping[str, str] | None = None,
) -> str:
    """Named lines of values by step. Empty if there is nothing to draw.

    Up to two lines are named inside the plot. With `colours`, by name, any number is drawn and none is named.
    """
    drawn = {name: _thinned(values) for name, values in lines.items() if values}
    if not drawn:
        return ""
    steps, values = zip(*(point for points in drawn.values() for point in points), strict=True)
    last = max(1, *steps)
    across = _ticks(0, last, least=1)
    up = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    def text(left: float, top: float, anchor: str, words: str, colour: str = "currentColor") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'

    parts = [text(x(step), _BOTTOM + 16, "middle", f"{step:,.0f}") for step in across if step <= last]
    parts.append(text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", "step"))
    for value in up:
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="currentColor" opacity=".15"/>')
        parts.append(text(_LEFT - 6, y(value) + 4, "end", label(value)))
    for index, (name, points) in enumerate(drawn.items()):
        colour = colours[name] if colours else _COLOURS[index]
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(points) <= 40:
            parts += [f'<circle cx="{x(step)}" cy="{y(value)}" r="2" fill="{colour}"/>' for step, value in points]
        if len(drawn) > 1 and not colours:
            parts.append(text(_RIGHT, _TOP + 14 * (index + 1), "end", name, colour))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(" and ".join(drawn))} by step" '
        f'font-size="13" font-family="sans-serif" style="width:100%;max-width:640px">{"".join(parts)}</svg>'
    )


def loss_plot(series: dict[str, dict[int, float]]) -> str:
    """Or the reward, in a run that has one: its loss says nothing."""
    if "reward" in series:
        return plot({"reward": series["reward"], "evaluation reward": series.get("eval_reward", {})})
    return plot({"loss": series.get("loss", {}), "evaluation loss": series.get("eval_loss", {})})
