"""A cluster of two nodes, in namespaces of this machine. `make test-cluster` installs its programs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.helpers.processes import run_command, wait_until

PROGRAMS = [
    "unshare",
    "nsenter",
    "ip",
    "script",
    "slurmctld",
    "slurmd",
    "srun",
    "sbatch",
    "mpirun.openmpi",
    "mpiexec.mpich",
]
UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])


class Cluster:
    def __init__(self, first_process, folder):
        self.enter = ["nsenter", "--target", first_process, "--net", "--uts", "--mount", "--pid"]
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH, "OMP_NUM_THREADS": "1"}
        self.env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")

    def run(self, script, **options):
        """Run a shell command on node1, in the test's folder. As for a user, no network interface has been chosen."""
        script = f"unset GLOO_SOCKET_IFNAME; cd '{Path.cwd()}'; {script}"
        return run_command(*self.enter, "bash", "-c", script, env=self.env, stdin=subprocess.DEVNULL, **options)

    def output(self, script):
        run = self.run(script)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout.strip()


def why_there_is_no_cluster():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the cluster's namespaces need root, on Linux"
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"the cluster needs {', '.join(missing)}"
    if len(os.sched_getaffinity(0)) < 2:
        return "the cluster's nodes need two cores"
    trial = run_command(*UNSHARE, "ip", "link", "add", "type", "veth", env={"PATH": PATH})
    return trial.returncode and f"this root may not create namespaces with a veth pair: {trial.stderr.strip()}"


@pytest.fixture(scope="session")
def nodes():
    if reason := why_there_is_no_cluster():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w") as log:  # short, for Slurm's sockets
        folder, command = Path(name), [*UNSHARE, "bash", Path(__file__).with_name("nodes.sh")]
        with subprocess.Popen(command, cwd=folder, env={"PATH": PATH}, stdout=log, stderr=log) as outer:
            try:
                wait_until(lambda: (folder / "ready").exists() or outer.poll() is not None, (folder / "log").read_text)
                assert outer.poll() is None, (folder / "log").read_text()
                yield Cluster(psutil.Process(outer.pid).children()[0].pid, folder)
            finally:
                outer.kill()


@pytest.fixture
def cluster(nodes):
    """The cluster, which is rid of this test's jobs afterwards."""
    yield nodes
    nodes.run("scancel --user root")
