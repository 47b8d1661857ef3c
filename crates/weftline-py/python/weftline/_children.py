"""Child processes: they must leave their parent's endpoints alone, and deliver what they have sent."""

import os
import sys
import threading

from ._native import close_all, note_fork

if sys.platform != "win32":
    os.register_at_fork(after_in_child=note_fork)

_watched_pid = 0


def _close_after_other_threads() -> None:
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    close_all()


def _finalize() -> None:
    if threading.main_thread().is_alive():
        # Older Pythons run finalizers first, and then wait for the threads, this one among them.
        threading.Thread(target=_close_after_other_threads, daemon=False).start()
    else:
        close_all()


def close_at_exit() -> None:
    """A child of multiprocessing's may end with os._exit, which runs no destructor or exit handler."""
    global _watched_pid
    if _watched_pid == os.getpid() or "multiprocessing" not in sys.modules:
        return
    import multiprocessing.util

    _watched_pid = os.getpid()
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _finalize, exitpriority=0)
