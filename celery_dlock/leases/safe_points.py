"""Decides from a body's stack and bytecode whether an exception may be raised where it is."""

import dis
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, lru_cache
from operator import attrgetter
from time import monotonic
from types import CodeType, FrameType
from typing import NamedTuple

from celery_dlock.leases.hold import Hold

# Only these surely lie inside the enclosing `try`. CPython leaves some, like a nested `try:`, out.
_ORDINARY = ("LOAD_", "BUILD_", "PUSH_NULL", "FOR_ITER")
_HANDLER_ENDS = ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS", "RETURN_", "END_ASYNC_FOR")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_GOTOS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")
_EXIT_STARTS = ("LOAD_CONST", "SWAP", "ROT_TWO")
# For how many seconds an interrupt waits for such code to finish.
LIBRARY_GRACE = 0.1
CLEANUP_GRACE = 0.2
CLEANUP_GRACE_AFTER_LOCK_LOST = 10.0
LOG_HANDLER_GRACE = 1.0

# How often the end of a loop is passed in search of a better point, before we raise there.
LOOP_ENDS_PASSED = 3

# Atomic code and all that it calls is never interrupted: it would swallow the error, or break.
_ATOMIC_PACKAGES = {"logging", "importlib._bootstrap", "_frozen_importlib"}
_ATOMIC_FUNCTIONS = {
    # kombu would wait for ever to close its half-read channel.
    ("kombu.messaging", "publish"),
    # The new process would run on, with no `Popen` object to end it.
    ("subprocess", "__init__"),
}
# These are interrupted only while they block, never while they update their state.
_PRIMITIVES = {"threading", "queue", "concurrent", "multiprocessing", "billiard", "gevent"}
# Our own code is atomic too, except these functions and their callers, which expect exceptions.
_OUR_OPENINGS = {
    ("celery_dlock.leases.interrupt", "run_interruptibly"),
    ("celery_dlock.leases.blocking", "wait"),
    ("celery_dlock.execution.attempt", "run_body"),
    ("celery_dlock.execution.attempt", "acquire_blocking"),
}
_SETUP_FUNCTIONS = {"__enter__", "__aenter__", "acquire"}
_CLEANUP_FUNCTIONS = {"__exit__", "__aexit__", "__del__", "release"}


def stack_under(root: FrameType, frame: FrameType | None) -> list[FrameType]:
    """The frames from `frame` up to, but without, `root`. Empty if `root` is not among them."""
    stack = []
    while frame and frame is not root:
        stack.append(frame)
        frame = frame.f_back
    return stack if frame else []


def outside_atomic_code(stack: list[FrameType]) -> list[FrameType]:
    """The outer frames of a stack: those that remain once all atomic code has returned."""
    start, is_open = 0, False
    for depth, frame in enumerate(stack, 1):
        module, package = _module(frame), _package(frame)
        function = (module, frame.f_code.co_name)
        is_open = is_open or function in _OUR_OPENINGS
        if (
            not _ATOMIC_PACKAGES.isdisjoint((module, package))
            or function in _ATOMIC_FUNCTIONS
            or (package == "celery_dlock" and not is_open)
        ):
            start = depth
    return stack[start:]


class SafePoints:
    """The decisions for one body. Each stack begins with the innermost frame."""

    def __init__(self, hold: Hold, body_module: str) -> None:
        self._hold = hold
        self._app_package = body_module.partition(".")[0]
        self._grace_since: dict[tuple[FrameType, str], float] = {}
        self._loop_ends = 0

    def while_running(self, stack: list[FrameType]) -> bool:
        """Whether to raise before the innermost frame's next instruction."""
        frame = stack[0]
        if _package(frame) in _PRIMITIVES or _package(frame) == "celery_dlock":
            return False
        layout = layout_of(frame.f_code)
        if frame.f_lasti in layout.returns:
            return len(stack) > 1 and self._is_about_to_commit(stack[1]) and self._allows(stack)
        # We prefer the app's own code, because a library's connection pool may be half updated.
        is_in_grace = self._is_library(frame) and self._is_in_grace(frame, "library", LIBRARY_GRACE)
        if not self._allows(stack) or is_in_grace:
            return False
        if frame.f_lasti not in layout.loop_ends:
            return True
        # The end of a loop is the last resort, if the loop is empty or always catches the error.
        self._loop_ends += 1
        return self._loop_ends > LOOP_ENDS_PASSED

    def _is_library(self, frame: FrameType) -> bool:
        is_installed = frame.f_code.co_filename.startswith(_library_folders())
        return is_installed and _package(frame) != self._app_package

    def _is_about_to_commit(self, caller: FrameType) -> bool:
        """Whether this call is the last step in an app's `with` block, such as a transaction."""
        is_apps = _module(caller) == "contextlib" or not self._is_library(caller)
        return is_apps and caller.f_lasti in layout_of(caller.f_code).returned_calls

    def while_blocked(self, stack: list[FrameType]) -> bool:
        """Whether to raise from the blocking call that the innermost frame is in."""
        # A log handler that hangs may be interrupted: logging swallows the error and stays sound.
        emits = [frame for frame in stack if frame.f_code.co_name == "emit"]
        if emits and not self._is_in_grace(emits[-1], "emit", LOG_HANDLER_GRACE):
            stack = [frame for frame in stack if _package(frame) != "logging"]
        return self._allows(stack)

    def _allows(self, stack: list[FrameType]) -> bool:
        if not stack or len(outside_atomic_code(stack)) < len(stack):
            return False
        # A list, so that `any` cannot stop before every frame's grace period has begun.
        return not any(list(self._graces(stack)))

    def _graces(self, stack: list[FrameType]) -> Iterator[bool]:
        grace = CLEANUP_GRACE_AFTER_LOCK_LOST if self._hold.was_raised else CLEANUP_GRACE
        for frame in stack:
            code = frame.f_code
            if code.co_name in _CLEANUP_FUNCTIONS or frame.f_lasti in layout_of(code).cleanup:
                yield self._is_in_grace(frame, "cleanup", grace)
            elif code.co_name in _SETUP_FUNCTIONS:
                yield self._is_in_grace(frame, "setup", CLEANUP_GRACE)

    def _is_in_grace(self, frame: FrameType, reason: str, grace: float) -> bool:
        now = monotonic()
        return now < self._grace_since.setdefault((frame, reason), now) + grace

    def forget_all_but(self, stack: list[FrameType]) -> None:
        known = self._grace_since.copy().items()
        self._grace_since = {key: since for key, since in known if key[0] in stack}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


@cache
def _library_folders() -> tuple[str, ...]:
    return ("<frozen ", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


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
