#!/bin/sh
# Starts Slurm on a test host's loopback, with the nodes n1 to n3, and waits until they are idle.
# SLURM_CONF must be /run/slurm/slurm.conf.
set -eu
mkdir -p /run/slurm/state /run/munge
cd /run/slurm
mungekey --create --keyfile munge.key
munged --force --key-file munge.key --log-file munge.log --seed-file /run/slurm/munge.seed

cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname)(127.0.0.1)
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/%n.log
CONF
for number in 1 2 3; do
    echo "NodeName=n$number NodeHostname=$(hostname) NodeAddr=127.0.0.1 Port=1700$number CPUs=4"
done >>slurm.conf
echo "PartitionName=all Nodes=ALL Default=YES State=UP" >>slurm.conf


# Nothing here uses cgroups, and the host has none to detect.
echo CgroupPlugin=cgroup/v1 >cgroup.conf

slurmctld
for node in n1 n2 n3; do slurmd -N $node; done
until [ "$(sinfo --noheader --states=idle --responding --format=%D)" = 3 ]; do sleep 0.1; done
