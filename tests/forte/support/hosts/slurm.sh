#!/bin/sh
# Starts Slurm on a test host, with the nodes n1 to n3, and waits until they are idle. Node nN runs
# on hostN if there is one, and otherwise here.
# Each has four CPUs, four GPUs that are mere device files, and two of the resource `disk`.
# SLURM_CONF must be /run/slurm/slurm.conf.
set -eu
mkdir -p /run/slurm/state /run/munge
cd /run/slurm
mungekey --create --keyfile munge.key
munged='munged --force --key-file munge.key --log-file munge.log --seed-file /run/slurm/munge.seed'
$munged
host_of() { grep -ow "host$1" /etc/hosts || hostname; }

cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname)
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu,disk
TaskProlog=/run/slurm/task-prolog
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/%n.log
CONF
for number in 1 2 3; do
    echo "NodeName=n$number NodeHostname=$(host_of $number) Port=1700$number" \
        CPUs=4 Gres=gpu:4,disk:2
done >>slurm.conf
echo "PartitionName=all Nodes=ALL Default=YES State=UP" >>slurm.conf

for number in 0 1 2 3; do mknod "gpu$number" c 1 3; done
printf '%s\n' 'Name=gpu File=/run/slurm/gpu[0-3]' 'Name=disk Count=2 Flags=CountOnly' >gres.conf

# As a site's would, this sets variables that differ from node to node and from step to step.
cat >task-prolog <<'PROLOG'
#!/bin/sh
echo "export SCRATCH=/scratch/$SLURMD_NODENAME"
[ -z "$SLURM_STEP_ID" ] || echo "export SLINGSHOT_VNIS=vni$SLURM_STEP_ID"
echo "unset ONLY_FOR_LOGINS"
PROLOG
chmod +x task-prolog

# Nothing here uses cgroups, and the host has none to detect.
echo CgroupPlugin=cgroup/v1 >cgroup.conf

slurmctld
for number in 1 2 3; do
    if [ "$(host_of $number)" = "$(hostname)" ]; then
        slurmd -N n$number
    else
        # shellcheck disable=SC2029 # this shell fills in the command
        tar -c ./*.conf gpu? munge.key task-prolog | ssh "host$number" \
            "mkdir /run/slurm /run/munge && cd /run/slurm && tar -x && $munged &&
            SLURM_CONF=$SLURM_CONF slurmd -N n$number"
    fi
done
until [ "$(sinfo --noheader --states=idle --responding --format=%D)" = 3 ]; do sleep 0.1; done
