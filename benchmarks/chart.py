"""The README's chart: our time as a share of the best peer's."""

from collections.abc import Sequence
from html import escape

from benchmarks.rig import Result

LEFT, BAR, ROW = 150, 330, 50


def draw(results: Sequence[Result]) -> str:
    parts = []
    for row, result in enumerate(results):
        top = 14 + row * ROW
        parts.append(f'<text x="12" y="{top + 22}" font-weight="bold">{result.chart}</text>')
        longest = max(result.values[result.ours], result.values[result.best_peer])
        bars = [(result.ours, "celery-dlock", "#1a7f37"), (result.best_peer, "", "#afb8c1")]
        for line, (name, label, colour) in enumerate(bars):
            value, y = result.values[name], top + line * 18
            width = max(BAR * value / longest, 1)
            text = escape(f"{value:,.0f} {result.unit}  {label or name}")
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>'
            )
            parts.append(f'<text x="{LEFT + width + 6:.0f}" y="{y + 12}">{text}</text>')
    size = f'width="680" height="{len(results) * ROW + 14}"'
    font = 'font-family="sans-serif" font-size="12" fill="#24292f"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            f'<rect {size} rx="6" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
