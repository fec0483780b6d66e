#!/bin/sh
# The first process of a test host, in new namespaces. The host lives until its input closes.
#
# usage: boot.sh NAME LAN_DIRECTORY
set -eu
name=$1
cd "$2"
mkdir -p "$name/tmp" "$name/home" "$name/bin"
chmod 1777 "$name/tmp"
cp -a ssh/. "$name/home/.ssh"

echo "$name" >/proc/sys/kernel/hostname
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mkdir /run/sshd
cp hosts nsswitch.conf sshd_config /run
# Each mount may hide the path to this directory, so sources stay relative.
share() { mount --no-canonicalize --bind "$1" "$2"; }
share /run/hosts /etc/hosts
share /run/nsswitch.conf /etc/nsswitch.conf
share shared /mnt
share "$name/bin" /usr/local/bin
share "$name/home" /root
share "$name/tmp" /tmp
cd /

ip link set lo up
/usr/sbin/sshd -f /run/sshd_config -E /run/sshd.log -D </dev/null >/dev/null &
until [ -s /run/sshd.pid ]; do
    kill -0 $!
    sleep 0.01
done
echo up
# While it waits, the shell also reaps the host's orphans.
cat >/dev/null
