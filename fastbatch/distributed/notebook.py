"""Showing in a notebook's cell what the ranks of `launch` print and display.

A spawned rank has no connection to the kernel, and what a forked one sends through its copy arrives out of order. So
ranks write each piece of output to a file in a folder, and the kernel shows those files and deletes them. Unlike a
shared pipe, that is left in order by a rank or worker that is killed in mid-message.

IPython and matplotlib are imported only in a notebook, which has them.
"""

import importlib
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastcore.imports import noop

from fastbatch.utils import pickling

_INLINE = "matplotlib_inline.backend_inline"


def _shell() -> Any:
    """Return IPython's shell, or None outside IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_kernel() -> bool:
    """Whether this process runs the cells of a notebook."""
    return hasattr(_shell(), "kernel")


class CellOutput:
    """Carries the ranks' output to the running cell: the text of every rank, and the displays and figures of rank 0.

    The kernel creates it, and each rank gets a copy.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()
        matplotlib = importlib.import_module("matplotlib")
        importlib.import_module("matplotlib.pyplot").draw_if_interactive()  # loads the backend, which changes settings
        self.shows_figures = matplotlib.get_backend().lower() != "agg"
        self.style = {name: value for name, value in matplotlib.rcParams.items() if name != "backend"}

    # In the kernel

    def show(self) -> None:
        """Show what the ranks have sent since the last call."""
        for file in sorted(self.folder.glob("*.ready")):
            kind, args, kwargs = pickle.loads(file.read_bytes())
            file.unlink()
            call = getattr(sys, kind).write if kind in ("stdout", "stderr") else getattr(_shell().display_pub, kind)
            call(*args, **kwargs)

    # In a rank

    @contextmanager
    def capturing(self, rank: int) -> Iterator[None]:
        """Send this process's output to the cell from now on, and the open figures at the end of the block."""
        if session := getattr(sys.stdout, "session", None):
            session.pid = os.getpid()  # or Jupyter drops a forked rank's widgets, as messages "from fork"
        sys.stdout, sys.stderr = _Stream(self, "stdout"), _Stream(self, "stderr")
        publisher = _shell().display_pub
        for method in ("publish", "clear_output"):
            setattr(publisher, method, self._sender(method) if rank == 0 else noop)
        inline = self._draw_inline() if self.shows_figures else None
        try:
            yield
        finally:
            if inline is not None and rank == 0:
                inline.flush_figures()  # as at the end of a cell

    def _draw_inline(self) -> Any:
        """Make figures static pictures in the kernel's style, and return the backend that displays them."""
        pyplot, inline = importlib.import_module("matplotlib.pyplot"), importlib.import_module(_INLINE)
        pyplot.switch_backend(f"module://{_INLINE}")
        inline.configure_inline_support(_shell(), "inline")
        pyplot.rcParams.update({name: value for name, value in self.style.items() if value != pyplot.rcParams[name]})
        pyplot.close("all")  # those that a forked rank has inherited are the kernel's to show
        return inline

    def _sender(self, method: str) -> Callable[..., None]:
        def send(*args: Any, **kwargs: Any) -> None:
            sys.stdout.flush()
            sys.stderr.flush()
            self.send(method, *args, **kwargs)

        return send

    def send(self, kind: str, /, *args: Any, **kwargs: Any) -> None:
        """Have the kernel write to the stream that `kind` names, or call that method of its display publisher."""
        file = self.folder / f"{time.monotonic_ns():020}-{os.getpid()}-{threading.get_ident()}"
        with suppress(FileNotFoundError):  # a process that a rank has started may outlive `launch`
            file.write_bytes(pickle.dumps((kind, args, kwargs)))
            file.rename(file.with_suffix(".ready"))


class _Stream(io.TextIOBase):
    """A rank's `sys.stdout` or `sys.stderr`. It sends whole lines, so that those of two ranks are not mixed."""

    encoding = "utf-8"

    def __init__(self, output: CellOutput, name: str) -> None:
        self._output, self._name, self._pending = output, name, ""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2  # for `subprocess` and `faulthandler`

    def write(self, text: str) -> int:
        self._pending += text
        if "\n" in text or "\r" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._pending = self._pending, ""
        if text:
            self._output.send(self._name, text)


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


def with_shell(target: Callable[..., None]) -> Any:
    """Return a stand-in for the `target` of a spawned process, which starts an IPython shell before it is unpickled.

    fastai chooses between bars for a notebook and for a terminal on import, and unpickling `target` imports it.
    """

    def start_shell(pickled: bytes) -> Any:  # nested, so that it is pickled by value and imports no fastbatch
        traitlets = importlib.import_module("traitlets.config")
        config = traitlets.Config({"HistoryManager": {"enabled": False}})
        shell = importlib.import_module("IPython").InteractiveShell.instance(config=config)
        shell.enable_gui = lambda gui=None: None  # matplotlib calls it, and a plain shell has no event loop
        shell.builtin_trap.activate()  # provides `get_ipython`
        return pickle.loads(pickled)

    return _Call(pickle.loads, pickling.dumps(_Call(start_shell, pickle.dumps(target))))
