#!/bin/bash
# slurm.sh DIR [LINE...] runs a two-node Slurm until its standard input ends, and
# prints "ready" when it takes jobs. Each LINE is added to slurm.conf.
#
# Run it as process 1 of new network, host-name, IPC, mount and process namespaces:
# nothing it starts or changes is then seen outside, or outlives it. Each node has
# a host name and a mount table of its own. Jobs run as the user "scientist".
set -eu
[ $$ = 1 ] || { echo "run this under unshare --net --uts --ipc --mount --pid --fork --mount-proc" >&2; exit 2; }
dir=$1
shift

await() {
	until "$@" >/dev/null 2>&1; do
		[ $SECONDS -lt 100 ] || { echo "gave up waiting for: $*" >&2; exit 1; }
		sleep 0.1
	done
}
idle() { [ "$(sinfo -h -o %t:%D)" = idle:2 ]; }

ip link set lo up
# getaddrinfo(AI_ADDRCONFIG) finds nothing where 127.0.0.1 is the only address.
ip addr add 10.77.0.1/24 dev lo
hostname head
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /sys/fs/cgroup
ln -s "$dir" /run/test
mkdir -p /run/{etc,work,munge,lexfs,slurm/{state,n1,n2}}
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc
# Under a new name, since a container may have these bound from outside.
printf '127.0.0.1 localhost\n10.77.0.1 head n1 n2\n' >/run/hosts
touch /etc/hosts && mount --bind /run/hosts /etc/hosts
install -d -o 4242 /run/home
echo 'scientist:x:4242:4242::/run/home:/bin/sh' >>/etc/passwd
echo 'scientist:x:4242:' >>/etc/group
: >/etc/fuse.conf
mkdir -p /etc/lexfs /etc/slurm
echo LEXFS_LISTEN=127.0.0.1 >/etc/lexfs/lexfs.env
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
mount --bind /bin/true /usr/bin/logger
[ ! -e "$dir/systemctl" ] || mount --bind "$dir/systemctl" /usr/bin/systemctl

head -c 64 /dev/urandom >/run/munge/key
chmod 600 /run/munge/key
munged --foreground --force --key-file /run/munge/key --seed-file /run/munge/seed 2>"$dir/munged.log" &
await munge -n

# Unlike v2, this plugin touches no cgroup unless another plugin asks it to.
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
KillWait=60
MailProg=/bin/true
NodeName=n1 NodeHostname=n1 Port=17001 CPUs=16 RealMemory=8000
NodeName=n2 NodeHostname=n2 Port=17002 CPUs=16 RealMemory=8000
PartitionName=all Nodes=n[1-2] Default=YES State=UP
$(printf '%s\n' "$@")
CONF
slurmctld -D -c 2>"$dir/slurmctld.log" &
await scontrol ping
for node in n1 n2; do
	unshare --uts --mount sh -c 'hostname $0 && mount -t tmpfs tmpfs /run/lexfs && exec slurmd -D -N $0' $node \
		>"$dir/$node.log" 2>&1 &
done
await idle
echo ready
cat >/dev/null
