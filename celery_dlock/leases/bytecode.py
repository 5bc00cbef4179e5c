"""Finds a function's cleanup code, and the instructions at which raising skips no handler."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from types import CodeType
from typing import NamedTuple

# Only these surely lie inside the enclosing `try`. CPython leaves some, like a nested `try:`, out.
_ORDINARY = ("LOAD_", "BUILD_", "PUSH_NULL", "FOR_ITER")
_HANDLER_ENDS = ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS", "RETURN_", "END_ASYNC_FOR")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_GOTOS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")
_EXIT_STARTS = ("LOAD_CONST", "SWAP", "ROT_TWO")


class Layout(NamedTuple):
    """Sets of instruction offsets."""

    candidates: frozenset[int]
    """Raising here skips no handler: line starts, loop ends, ends of `with` blocks, and returns."""
    loop_ends: frozenset[int]
    returned_calls: frozenset[int]
    """Calls whose value is returned out of a `with` block, so that no safe point follows them."""
    returns: frozenset[int]
    cleanup: frozenset[int]
    """Everything in an `except` or `finally` block."""


@lru_cache(maxsize=1024)
def layout_of(code: CodeType) -> Layout:
    program = list(dis.get_instructions(code))
    line = {at: number for start, end, number in code.co_lines() for at in range(start, end, 2)}
    with_lines = {line[op.offset] for op in program if op.opname == "WITH_EXCEPT_START"}
    # By line, because a `finally` block is compiled again for each normal way out.
    cleanup_lines = {line[offset] for offset in _in_handlers(program)} - {None}
    loops = {op.offset: op.argval for op in program if _jumps(op) and op.argval <= op.offset}
    heads = set(loops.values())
    starts = {offset for offset, _ in dis.findlinestarts(code)} | heads
    ordinary = {op.offset for op in program if op.opname.startswith(_ORDINARY)}
    # Where the last statement of a `with` block stores or drops its value.
    with_ends: set[int] = set()
    returned_calls: set[int] = set()
    for before, op, after in zip(program, program[1:], program[2:], strict=False):
        is_call = op.opname.startswith("CALL")
        drops_result = op.opname == "POP_TOP" and before.opname.startswith("CALL")
        if with_lines and (is_call or drops_result or op.opname.startswith("STORE_")):
            onward = _next_real(program, after.offset)
            here, there = line[op.offset] or 0, line[onward.offset] or 0
            goes_back_to_with = there in with_lines and here not in with_lines and there < here
            if goes_back_to_with and onward.opname in _EXIT_STARTS:
                # During a call, `f_lasti` can point into the inline caches that follow it.
                (returned_calls if is_call else with_ends).update(range(op.offset, after.offset))
    # Not `with` lines: Python returns to those just before it calls `__exit__`.
    line_starts = {at for at in starts & ordinary if line[at] not in with_lines}
    loop_ends = frozenset(end for end, head in loops.items() if not _is_exit(program, head))
    returns = frozenset(op.offset for op in program if op.opname in _RETURNS)
    return Layout(
        returns | loop_ends | line_starts | with_ends,
        loop_ends,
        frozenset(returned_calls),
        returns,
        # A backward jump out of a handler counts as part of the line that it jumps to.
        frozenset(at for at in line if line[loops.get(at, at)] in cleanup_lines),
    )


def _jumps(op: dis.Instruction) -> bool:
    return op.opcode in dis.hasjrel or op.opcode in dis.hasjabs


def _next_real(program: list[dis.Instruction], offset: int) -> dis.Instruction:
    """The first instruction from there on that does any work."""
    for op in program[bisect_left(program, offset, key=attrgetter("offset")) :]:
        if op.opname not in ("NOP", "POP_BLOCK"):
            break
    return _next_real(program, op.argval) if op.opname == "JUMP_FORWARD" else op


def _is_exit(program: list[dis.Instruction], offset: int) -> bool:
    """Whether the code there loads `None`, as it does to call `__exit__`."""
    op = next(op for op in program if op.offset >= offset and op.opname != "NOP")
    return op.opname == "LOAD_CONST" and op.argval is None


def _in_handlers(program: list[dis.Instruction]) -> Iterator[int]:
    index = {op.offset: number for number, op in enumerate(program)}
    # Python 3.10 names a handler where its block begins. Later ones mark the handler itself.
    todo = [index[op.argval] for op in program if op.opname == "SETUP_FINALLY"]
    todo += [index[op.offset] + 1 for op in program if op.opname == "PUSH_EXC_INFO"]
    seen = set()
    while todo:
        op = program[number := todo.pop()]
        if number in seen or op.opname == "WITH_EXCEPT_START":
            continue
        seen.add(number)
        yield op.offset
        if _jumps(op):
            todo.append(index[op.argval])
        if not op.opname.startswith(_HANDLER_ENDS + _GOTOS):
            todo.append(number + 1)
