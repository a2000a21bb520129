#!/usr/bin/env bash
# Two Slurm nodes with a cable between them and none to anywhere else. conftest.py starts this as the first process of
# new namespaces, so the machine sees none of its addresses and mounts, and everything ends with it.
set -euo pipefail
[[ $$ == 1 ]] || { echo "This script runs only in namespaces of its own." >&2; exit 1; }

printf '%s\n' '127.0.0.1 localhost' '192.0.2.1 node1' '192.0.2.2 node2' > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs none /run

hostname node1
ip netns add node2
ip link add eth0 type veth peer name eth0 netns node2
ip address add 192.0.2.1/24 dev eth0
ip -n node2 address add 192.0.2.2/24 dev eth0
for interface in lo eth0; do
    ip link set $interface up
    ip -n node2 link set $interface up
done

mkdir state
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/%n
SlurmdPidFile=$PWD/%n.pid
SlurmctldPidFile=$PWD/controller.pid
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
export SLURM_CONF=$PWD/slurm.conf
slurmctld -D &
slurmd -D &
nsenter --net=/run/netns/node2 unshare --uts sh -c 'hostname node2; exec slurmd -D' &

until [[ $(sinfo --noheader --format '%D %t' || true) == '2 idle' ]]; do sleep 0.2; done
touch ready
wait
