"""Raises KeyboardInterrupt at a chosen line of deltastore's own code, on the calling thread."""

import sys
from pathlib import Path

import deltastore

PACKAGE = str(Path(deltastore.__file__).parent)


def run_traced(action, on_line):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


def lines_of(action):
    """Runs the action, and returns each line that it ran, in order and with repeats."""
    lines = []
    run_traced(action, lines.append)
    return lines


def interrupt(action, line, visit=1):
    """Returns whether the action got to that visit of the line. `None` stands for any line."""
    visits = 0

    def count(at):
        nonlocal visits
        visits += line in (at, None)
        if visits == visit:
            raise KeyboardInterrupt

    try:
        run_traced(action, count)
    except KeyboardInterrupt:
        return True
    return False
