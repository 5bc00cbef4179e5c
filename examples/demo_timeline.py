"""Draws the demo's calls along a time axis, for a terminal or as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

COLUMNS = 66
WIDTH, LEFT, RIGHT, ROW = 760, 96, 24, 15
INK, FAINT, GRID, RED = "#1f2328", "#6e7781", "#e4e8ec", "#cf222e"
COLOURS = ("#0969da", "#1a7f37")


class Call(NamedTuple):
    policy: str
    name: str
    sent: float
    ran: tuple[float, float] | None
    """Its start and end, or None if it was skipped."""


def _span(calls: Sequence[Call]) -> float:
    return math.ceil(max(call.ran[1] if call.ran else call.sent for call in calls) * 2) / 2


def as_text(calls: Sequence[Call], policies: Mapping[str, str]) -> str:
    span, lines = _span(calls), []
    for policy, meaning in policies.items():
        lines.append(f"{policy}: {meaning}")
        for call in (call for call in calls if call.policy == policy):
            sent, *ran = (round(time / span * COLUMNS) for time in (call.sent, *(call.ran or ())))
            bar = "·" * (ran[0] - sent) + "█" * max(ran[1] - ran[0], 1) if ran else "x skipped"
            lines.append(f"  {call.name}  {' ' * sent}{bar}")
        lines.append("")
    lines.append(f"{'':11}0 s {'─' * (COLUMNS - 10)} {span:.1f} s")
    lines.append(f"{'':11}█ running   · waiting, without a worker slot")
    return "\n".join(lines)


def as_svg(calls: Sequence[Call], policies: Mapping[str, str]) -> str:
    span, names = _span(calls), sorted({call.name for call in calls})

    def x(time: float) -> float:
        return round(LEFT + time / span * (WIDTH - LEFT - RIGHT), 1)

    shapes, y = [], 8
    for policy, meaning in policies.items():
        y += 22
        shapes.append(_text(16, y, policy, INK, 'font-size="14" font-weight="bold"'))
        shapes.append(_text(LEFT, y, meaning, INK, 'font-size="13"'))
        own = [call for call in calls if call.policy == policy]
        for second in range(int(span) + 1):
            shapes.append(f'<path d="M{x(second)} {y + 7}v{len(own) * ROW + 2}" stroke="{GRID}"/>')
        for call in own:
            y += ROW
            colour = COLOURS[names.index(call.name) % len(COLOURS)]
            shapes.append(_text(16, y + 4, call.name, FAINT, 'font-family="monospace"'))
            if call.ran:
                shapes.append(_waiting(x(call.sent), x(call.ran[0]), y))
                shapes.append(_running(x(call.ran[0]), x(call.ran[1]), y, colour))
            else:
                shapes.append(_skipped(x(call.sent), y))
        y += 10
    y += 14
    for second in range(int(span) + 1):
        shapes.append(_text(x(second), y, f"{second} s", FAINT, 'text-anchor="middle"'))
    y += 20
    shapes += [_running(LEFT, LEFT + 28, y, COLOURS[0]), _text(LEFT + 34, y + 4, "running", FAINT)]
    shapes += [_waiting(LEFT + 110, LEFT + 140, y), _skipped(LEFT + 360, y)]
    shapes.append(_text(LEFT + 146, y + 4, "sent, and waiting without a slot", FAINT))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 18}" '
            f'viewBox="0 0 {WIDTH} {y + 18}" font-family="sans-serif" font-size="11">',
            "<title>The same five calls under skip, retry and wait</title>",
            f'<rect width="{WIDTH}" height="{y + 18}" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, words: str, colour: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" {style}>{words}</text>'


def _running(left: float, right: float, y: float, colour: str) -> str:
    return f'<rect x="{left}" y="{y - 5}" width="{right - left:.1f}" height="10" fill="{colour}"/>'


def _waiting(left: float, right: float, y: float) -> str:
    return (
        f'<path d="M{left} {y}H{right}" stroke="{FAINT}" stroke-dasharray="2 3"/>'
        f'<circle cx="{left}" cy="{y}" r="2.5" fill="{FAINT}"/>'
    )


def _skipped(x: float, y: float) -> str:
    cross = f'<path d="M{x - 4:.1f} {y - 4}l8 8m0-8l-8 8" stroke="{RED}" stroke-width="2"/>'
    return cross + _text(round(x + 10, 1), y + 4, "skipped", RED)
