"""Background threads that neither keep the interpreter from ending nor crash it as it does."""

import atexit
import threading
import time
from collections.abc import Callable

_EXIT_SECONDS = 5.0
_running: dict[threading.Thread, Callable[[], None]] = {}


def start_thread(name: str, work: Callable[[], None], stop: Callable[[], None]) -> None:
    """Run `work` on a daemon thread. `stop` must make it return soon."""

    def run() -> None:
        try:
            work()
        finally:
            del _running[thread]

    thread = threading.Thread(target=run, name=name, daemon=True)
    _running[thread] = stop
    thread.start()


@atexit.register
def _wind_down() -> None:
    # A daemon thread that is still inside C++ (Arrow, torch) when Python ends aborts the process.
    alive = {thread: stop for thread, stop in _running.copy().items() if thread.is_alive()}
    for stop in set(alive.values()):
        stop()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in alive:
        thread.join(max(0.0, deadline - time.monotonic()))
