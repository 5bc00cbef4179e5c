"""Makes another thread call us before each instruction of chosen functions, as a debugger does.

An exception that is sent to a thread arrives at an unknown later instruction. A callback runs in
that thread, so it can raise at exactly the instruction that it has examined. Tracing starts only
when `Stepper.watch` is called.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from celery_dlock.compat import threads

Step = Callable[[FrameType], None]

_watched: dict[Step, set[CodeType]] = {}
_mutex = threads.mutex()


def _dispatch(frame: FrameType) -> None:
    for step, codes in _watched.copy().items():
        if frame.f_code in codes:
            step(frame)


def _is_watched(code: CodeType) -> bool:
    return any(code in codes for codes in _watched.copy().values())


if sys.version_info >= (3, 12):
    _TOOL = "celery-dlock"

    def _on_instruction(code: CodeType, offset: int) -> None:
        _dispatch(sys._getframe(1))

    def _tool_id() -> int | None:
        # The other ids are meant for debuggers, coverage, profilers and optimizers.
        for number in 4, 3, 5, 2, 1, 0:
            if sys.monitoring.get_tool(number) is None:
                sys.monitoring.use_tool_id(number, _TOOL)
                event = sys.monitoring.events.INSTRUCTION
                sys.monitoring.register_callback(number, event, _on_instruction)
            if sys.monitoring.get_tool(number) == _TOOL:
                return number
        return None

    class Stepper:
        """Create and stop it in the traced thread. `step` may be called in other threads too."""

        def watch(self, step: Step, frames: list[FrameType]) -> None:
            codes = {frame.f_code for frame in frames}
            with _mutex:
                before, _watched[step] = _watched.get(step, set()), codes
                self._update(before ^ codes)

        def stop(self, step: Step) -> None:
            with _mutex:
                self._update(_watched.pop(step, set()))

        @staticmethod
        def _update(codes: set[CodeType]) -> None:
            if (tool := _tool_id()) is not None:
                for code in codes:
                    events = sys.monitoring.events.INSTRUCTION if _is_watched(code) else 0
                    sys.monitoring.set_local_events(tool, code, events)

else:
    _pointer = ctypes.c_void_p
    _TraceFunction = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, _pointer, ctypes.c_int, _pointer)
    _thread_state = ctypes.PYFUNCTYPE(_pointer)(("PyThreadState_Get", ctypes.pythonapi))
    _set_trace = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, _TraceFunction, _pointer)(
        ("_PyEval_SetTrace", ctypes.pythonapi)
    )

    def _trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "call":
            frame.f_trace_opcodes = _is_watched(frame.f_code)
            return _trace if frame.f_trace_opcodes else None
        if event == "opcode":
            try:
                _dispatch(frame)
            except BaseException:
                # Python ends tracing when a tracer raises. The next call or return resumes it.
                if sys.getprofile() is None:
                    sys.setprofile(_resume)
                raise
        return _trace

    def _resume(frame: FrameType, event: str, argument: object) -> None:
        sys.setprofile(None)
        _trace_from(frame)

    def _trace_from(frame: FrameType | None) -> None:
        while frame:
            if _is_watched(frame.f_code):
                frame.f_trace, frame.f_trace_opcodes = _trace, True
            frame = frame.f_back
        with suppress(RuntimeError):  # Another thread is setting its tracer.
            sys.settrace(_trace)

    def _start_tracing(*_: object) -> int:
        """Hands over to `_trace`. Another thread can set only a C tracer, and ours cannot raise."""
        _trace_from(sys._getframe(1))
        return 0

    _starter = _TraceFunction(_start_tracing)

    class Stepper:
        """Create and stop it in the traced thread. `step` may be called in other threads too."""

        def __init__(self) -> None:
            self._thread_state, self._tracer = _thread_state(), sys.gettrace()

        def watch(self, step: Step, frames: list[FrameType]) -> None:
            _watched[step] = {frame.f_code for frame in frames}
            for frame in frames:
                frame.f_trace, frame.f_trace_opcodes = _trace, True
            with suppress(RuntimeError):
                _set_trace(self._thread_state, _starter, None)

        def stop(self, step: Step) -> None:
            _watched.pop(step, None)
            with suppress(RuntimeError):
                sys.settrace(None if self._tracer is _trace else self._tracer)
