"""`launch` in a real Jupyter kernel, with forked ranks and with spawned ones, as on GPUs."""

import base64
import io
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import KernelManager
from PIL import Image

from tests.helpers.processes import TESTS, has_ended, wait_until

SETUP = """
import multiprocessing, os, signal, subprocess, sys, time
from fastai.vision.all import *
from fastbatch import *
from tests.helpers.processes import rank, world
from tests.helpers.support import convnet, image_block, learner, point_dls, weights

multiprocessing.set_start_method({method!r})
plt.rcParams["figure.dpi"] = 20

def train(dls=None, *, bs=12, figure=True):
    dls = dls or dls_from_dblock(image_block(), {images!r}, bs=bs, seed=0, num_workers=0)
    learn = learner(dls, convnet(), cbs=[DDPCallback(timeout=100), ShapeLogCallback()])
    learn.fit(1)
    prediction = learn.predict(dls.valid.items[0])[2]
    learn.get_preds()
    if figure:
        learn.show_results(max_n=2, shuffle=False)
    print(f"rank {{rank()}} draws at {{plt.rcParams['figure.dpi']}} dpi")
    return torch.cat([weights(learn), prediction.as_subclass(Tensor)])

class Stuck(list):
    def __getitem__(self, i):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        Path(f"stuck-{{os.getpid()}}").touch()
        time.sleep(1000)

def hang():
    multiprocessing.set_start_method("fork", force=True)
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    if rank():  # as one that waits inside a collective, and runs no handler
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    next(iter(torch.utils.data.DataLoader(Stuck([0]), num_workers=1)))
"""


class Kernel:
    def __init__(self, folder):
        env = {**os.environ, "PYTHONPATH": str(TESTS.parent), "TMPDIR": str(folder)}
        env.pop("MPLBACKEND", None)
        self.folder = folder
        self.manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))  # another test may take a free port
        self.manager.start_kernel(cwd=folder, env=env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def run(self, code):
        """Run a cell, and return its text, its figures, and the last state of each display that has an id."""
        text, figures, displays = [], [], {}

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                text.append(content["text"])
            elif kind in ("display_data", "update_display_data"):
                if "image/png" in content["data"]:
                    figures.append(content["data"]["image/png"])
                elif name := content["transient"].get("display_id"):
                    assert (name in displays) == (kind == "update_display_data")
                    displays[name] = content["data"].get("text/html", "")

        reply = self.client.execute_interactive(code, timeout=200, output_hook=note)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(text), figures, list(displays.values())

    def start_hanging(self):
        """Start ranks that hang, each with a worker that hangs and another child. Return those six processes."""
        for file in self.folder.glob("stuck-*"):
            file.unlink()
        self.request = self.client.execute("launch(hang, nprocs=2)", stop_on_error=False)
        wait_until(lambda: len(list(self.folder.glob("stuck-*"))) == 2)
        workers = [psutil.Process(int(file.name.removeprefix("stuck-"))) for file in self.folder.glob("stuck-*")]
        self.started = [p for worker in workers for p in (worker.parent(), *worker.parent().children())]
        assert len(self.started) == 6
        return self.started

    def close(self):
        for process in getattr(self, "started", ()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(params=["fork", "spawn"])
def kernel(request, images):
    kernel = Kernel(Path.cwd())
    try:
        kernel.run(SETUP.format(method=request.param, images=str(images)))
        kernel.forks = request.param == "fork"
        yield kernel
    finally:
        kernel.close()


def check_training(kernel, cell, ranks, own_figures=0):
    """Check the output of a cell that runs `train`. Return its text, and the size of its first figure."""
    text, figures, displays = kernel.run(cell)
    assert len(figures) == 1 + own_figures and len(set(figures)) == len(figures)
    tables = [html for html in displays if "valid_loss" in html]
    assert len(tables) == 1 and "<td>0</td>" in tables[0] and "\r" not in text
    assert text.count(f"12 global on {ranks} process") == 1
    assert all(text.count(f"rank {rank} draws at 20.0 dpi\n") == 1 for rank in range(ranks))
    return text, Image.open(io.BytesIO(base64.b64decode(figures[0]))).size


PATCHES = """
class Doubled(TensorBase): pass

@IntToFloatTensor
def encodes(self, x: Doubled): return 2 * x

@functools.cache
def factorial(n): return n * factorial(n - 1) if n else 1

@patch
def area(x: Image.Image): return x.width * x.height

@ToTensor
def encodes(self, x: int): return Doubled([x * Image.new("L", (factorial(3), 1)).area() // 6])

@patch
def create_item(self: TfmdDL, i): return x + 10 if type(x := self._orig_create_item(i)) is int else x

@patch(cls_method=True)
def kind(cls: Learner): return cls.__name__

@patch(as_prop=True)
def items_seen(self: Learner): return len(self.dls.train_ds)

stock_validate = Learner.validate
Learner.validate = lambda self: [100 + stock_validate(self)[0]]

def patched(num_workers):
    stock = TfmdDL([1, 2], bs=2, after_item=ToTensor, after_batch=IntToFloatTensor)
    batches = [b.tolist() for b in rebatch(DataLoaders(stock), num_workers=num_workers).train]
    learn = learner(point_dls(num_workers=0))
    return batches, learn.kind(), learn.items_seen, learn.validate()

assert patched(0)[:3] == ([[[22], [24]]], "Learner", 50) and patched(0)[3][0] > 100
assert launch(lambda: (patched(1), factorial), nprocs=2) == (patched(0), factorial), "in a rank's worker"

@patch
def _step(self: Learner):
    nn.utils.clip_grad_norm_(learn.model.parameters(), LIMIT)
    self.opt.step()

def lower(cb):
    global LIMIT
    LIMIT /= 2

results = []
for n in (1, 2):
    LIMIT, learn = 0.1, learner(point_dls(bs=12 // n, num_workers=0))
    launch(learn.fit, 2, cbs=Callback(before_epoch=lower), nprocs=n)
    results.append(weights(learn))
assert torch.allclose(*results, atol=1e-6), "with the notebook's globals"
"""


def test_a_session(kernel, images):
    """One test, since starting a kernel takes most of the time."""
    kernel.run("alone = train(figure=False)")
    text, shared = check_training(kernel, "shared = launch(train, bs=6, nprocs=2)", 2)  # the kernel's first figure
    _, alone = check_training(kernel, "train();", 1)
    assert shared == alone  # the grid of `fastai.vision`, which `train` does not refer to, in the kernel's style
    assert "Warning:" not in text
    kernel.run("assert (shared - alone).abs().max() < 1e-5")
    _, _, displays = kernel.run("learn = learner(point_dls(bs=6)).to_fast(); launch(learn.fine_tune, 1, 0.1, nprocs=2)")
    assert sum("valid_loss" in html for html in displays) == 2  # frozen, and then not
    kernel.run("one = learner(point_dls(bs=12)); one.fine_tune(1, 0.1)")
    kernel.run("assert (weights(learn) - weights(one)).abs().max() < 1e-6 and len(learn.recorder.values) == 1")
    if kernel.forks:  # with loaders whose workers are running in the kernel
        kernel.run(f"dls = dls_from_dblock(image_block(), {str(images)!r}, bs=4, num_workers=1); train(dls);")
        check_training(kernel, "plt.plot([1, 2]); launch(train, dls, nprocs=3);", 3, own_figures=1)
        text, figures, _ = kernel.run(
            "def fail():\n    if not rank(): plt.plot([1]); print('so far', end=''); raise KeyError\n"
            "try: launch(fail, nprocs=2)\nexcept KeyError: pass"
        )
        assert "so far" in text and len(figures) == 1
    kernel.run(PATCHES)

    started = kernel.start_hanging()
    kernel.manager.interrupt_kernel()
    reply = kernel.client.get_shell_msg(timeout=60)
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (kernel.request, "KeyboardInterrupt")
    wait_until(lambda: all(map(has_ended, started)))
    assert not list(kernel.folder.glob("fastbatch-*"))

    started = kernel.start_hanging()
    everything = kernel.process.children(recursive=True)
    kernel.process.send_signal(signal.SIGKILL)  # not its process group, as when it runs out of memory
    wait_until(lambda: all(map(has_ended, [*started, *everything])))
    assert not list(kernel.folder.glob("fastbatch-*"))
