#!/bin/busybox sh
# shellcheck shell=sh
# The guest's first process. It runs /job among the host's files, and reports the status on the second serial port.
/bin/busybox --install -s /bin
while read -r module; do insmod "/modules/$module"; done </modules/order
mkdir /host /view
for place in /host /view; do
    mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 "${place#/}" "$place"
done
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm /host/dev/pts
mount -t devpts pts /host/dev/pts
ln -s /proc/self/fd /host/dev/fd
for folder in tmp run dev/shm; do mount -t tmpfs tmp "/host/$folder"; done
# The workspace may lie under one of those.
while read -r folder; do
    [ -d "/host$folder" ] || { mkdir -p "/host$folder" && mount --bind "/view$folder" "/host$folder"; }
done </folders
cp /job /host/run/job
hostname localhost
chroot /host /bin/bash /run/job "$(head -n 1 /folders)"
echo $? >/host/dev/ttyS1
poweroff -f
