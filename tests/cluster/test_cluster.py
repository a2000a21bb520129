"""Jobs under real Slurm, Open MPI, MPICH and torchrun, with the results compared to those of one process."""

import re
from pathlib import Path

import pytest

from tests.helpers.job import assert_two_ranks_gave_the_result_of_one
from tests.helpers.processes import TESTS, wait_until

SCRIPT = f"{TESTS / 'helpers' / 'job.py'} job"
JOB = f"python {SCRIPT}"
#: `report.py NAME` writes the number of ranks to report-NAME-RANK.
REPORT = """
import pathlib, sys
from fastbatch import environment
info = environment.require_rank_info()
pathlib.Path(f"report-{sys.argv[1]}-{info.rank}").write_text(str(info.world))
"""


@pytest.mark.parametrize(
    "start",
    [
        "WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500 srun --nodes 1 --nodelist node1 --ntasks 2 --mpi=pmi2",
        "salloc --nodes 2 --ntasks 2 mpirun.openmpi --bind-to none -x MASTER_ADDR=node1 -x MASTER_PORT=29500",
        "salloc --nodes 2 --ntasks 2 mpiexec.mpich -genv MASTER_ADDR node1 -genv MASTER_PORT 29500",
    ],
    ids=["srun with WORLD_SIZE and no RANK", "Open MPI on two nodes", "MPICH on two nodes"],
)
def test_ranks_share_the_fit(start, cluster):
    """The test of the sbatch file has plain `srun` on two nodes."""
    assert_two_ranks_gave_the_result_of_one(cluster.run(f"{start} {JOB}"))


@pytest.mark.parametrize("start", ["mpirun.openmpi --oversubscribe", "mpiexec.mpich"])
def test_mpi_on_one_node_needs_no_address(start, cluster):
    Path("tmp").mkdir()
    # The shell stays between the launcher and the rank, as a user's wrapper script would.
    run = cluster.run(f"{start} -n 2 sh -c 'TMPDIR=$PWD/tmp {JOB}; exit $?'")
    assert_two_ranks_gave_the_result_of_one(run)
    assert not list(Path("tmp").glob("fastbatch-*"))


def test_a_shell_from_srun_runs_alone_and_real_tasks_with_its_variables_do_not(cluster):
    Path("report.py").write_text(REPORT)
    Path("typed").write_text("python report.py shell; srun --overlap --ntasks 2 python report.py nested; exit\n")
    srun = "srun --nodes 1 --ntasks 2 --cpu-bind=none --pty"
    cluster.output(f"script --quiet --return --command '{srun} bash --norc' /dev/null < typed")
    cluster.output(f"script --quiet --return --command '{srun} python report.py direct' /dev/null")
    expected = {f"report-{how}-{rank}": "2" for how in ("nested", "direct") for rank in (0, 1)}
    assert {file.name: file.read_text() for file in Path().glob("report-*")} == {"report-shell-0": "1", **expected}


def test_nodes_whose_names_lead_to_loopback_are_told_to_choose_an_interface(cluster):
    """As Debian and Ubuntu set up /etc/hosts."""
    hosts = "echo 127.0.1.1 $(hostname) > hosts-$SLURM_PROCID; mount --bind hosts-$SLURM_PROCID /etc/hosts"
    job = f"MASTER_ADDR=192.0.2.1 srun --nodes 2 --kill-on-bad-exit unshare --mount sh -c '{hosts}; exec {JOB}'"
    run = cluster.run(job)
    advice = r"host is node\d \(127.0.1.1\), and GLOO_SOCKET_IFNAME is not set.*lo, eth0"
    assert run.returncode != 0 and re.search(advice, run.stderr), run.stderr
    assert_two_ranks_gave_the_result_of_one(cluster.run(f"GLOO_SOCKET_IFNAME=eth0 {job}"))


def test_one_node_fails_while_the_other_is_busy_and_torchrun_restarts_both(cluster):
    """The nodes have no shared folder either."""
    for node in ("node1", "node2"):
        Path(node).mkdir()
    torchrun = "torchrun --nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint node1:29400 --rdzv-id job"
    run = cluster.run(f"srun --nodes 2 sh -c 'cd $(hostname) && exec {torchrun} {SCRIPT} busy'", timeout=500)
    assert_two_ranks_gave_the_result_of_one(run)
    assert run.stdout.count("Resuming at epoch 1, step 1") == 1


def test_the_manuals_sbatch_file_requeues_its_job_before_the_time_limit(cluster):
    def field(name):
        return re.search(rf"\b{name}=(\S+)", cluster.output(f"scontrol show job {job}"))[1]

    def output():
        return "".join(file.read_text() for file in Path().glob("slurm-*.out"))

    sbatch = TESTS.parent / "examples" / "requeue.sbatch"
    job = cluster.output(f"sbatch --parsable --nodes 2 --cpus-per-task 1 --time 60 {sbatch} {SCRIPT} await")
    wait_until(Path("struck-1").exists, output)
    cluster.output(f"scontrol update JobId={job} TimeLimit=2")  # the time is nearly up
    wait_until(lambda: field("Restarts") == "1" and field("JobState") == "PENDING", output)
    assert "Stopped by SIGTERM" in output() and not list(Path().glob("job-?.pt"))
    # Slurm would wait for two minutes. Some wait is needed, or the nodes take the new run for the one just revoked.
    cluster.output(f"scontrol update JobId={job} TimeLimit=60 StartTime=now+4")
    wait_until(lambda: field("JobState") in ("COMPLETED", "FAILED"), output)
    assert (field("JobState"), field("Restarts")) == ("COMPLETED", "1"), output()
    assert output().index("Stopped by SIGTERM") < output().index("Resuming at epoch 1")
    assert_two_ranks_gave_the_result_of_one()


def test_the_manuals_sbatch_file_does_not_requeue_a_job_that_fails_or_is_cancelled(cluster):
    Path("fails.py").write_text("raise SystemExit(3)")
    Path("waits.py").write_text("import pathlib, time\npathlib.Path('running').touch()\ntime.sleep(1000)")
    sbatch = f"sbatch --parsable {TESTS.parent / 'examples' / 'requeue.sbatch'}"
    jobs = [cluster.output(f"{sbatch} {script}") for script in ("fails.py", "waits.py")]
    wait_until(Path("running").exists, lambda: cluster.output("squeue"))
    cluster.output(f"scancel {jobs[1]}")
    wait_until(lambda: not cluster.output("squeue --noheader"), lambda: cluster.output("squeue"))
    states = [re.findall(r"(?:JobState|Restarts)=(\S+)", cluster.output(f"scontrol show job {job}")) for job in jobs]
    assert states == [["FAILED", "0"], ["CANCELLED", "0"]]
