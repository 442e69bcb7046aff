"""Work that goes on beside the caller's: the one thing in which the two flavours differ."""

import threading
from collections.abc import Callable


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
