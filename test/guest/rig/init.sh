#!/rig/busybox sh
# The guest's first process. It sets up a root, then evaluates each line that guest.py sends on the
# second serial port. The kernel's command line sets $share_root, $kernel_modules and $bash.
# shellcheck shell=dash disable=SC2154
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/run/busybox HOME=/root LC_ALL=C
/rig/busybox mkdir -p /proc /sys /dev /run/busybox /tmp /var/tmp /mnt
/rig/busybox --install -s /run/busybox
mount -t proc proc /proc
mount -t devtmpfs dev /dev

# A driver for one kind of CPU may refuse to load. What matters shows when a test looks for it.
for module in /rig/modules/*; do
	[ ! -f "$module" ] || insmod "$module" || true
done

root=/
if [ "$share_root" = 1 ]; then
	root=/rig/root
	mkdir -p /rig/host /rig/changes $root
	mount -t 9p -o trans=virtio,version=9p2000.L,ro,msize=512000,cache=loose host /rig/host
	mount -t tmpfs changes /rig/changes
	mkdir /rig/changes/upper /rig/changes/work
	mount -t overlay -o lowerdir=/rig/host,upperdir=/rig/changes/upper,workdir=/rig/changes/work \
		root $root
	mount -t proc proc $root/proc
	mount --bind /dev $root/dev
	mount --bind /run $root/run
	mkdir -p $root/rig $root/lib/modules
	cp /rig/busybox $root/rig
	rm -rf "$root/lib/modules/$(uname -r)"
	ln -s "$kernel_modules" $root/lib/modules
fi
mount -t sysfs sys $root/sys
mkdir /dev/shm /dev/pts /run/jobs
mount -t tmpfs shm $root/dev/shm
mount -t devpts pts $root/dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# Every request gets one reply: a line "NUMBER LENGTH", and then that many bytes.

# start JOB ESCAPED_SCRIPT: replies with the process id, which is also that of its group.
start() {
	printf %b "$2" > "/run/jobs/$1"
	: > "/run/jobs/$1.out"
	setsid chroot $root "$bash" -e -o pipefail "/run/jobs/$1" < /dev/null >> "/run/jobs/$1.out" 2>&1 &
	echo "$! 0"
}

# output JOB NUMBER: replies with the number and what the job has written so far.
output() {
	cp "/run/jobs/$1.out" /run/jobs/reply
	echo "$2 $(stat -c %s /run/jobs/reply)"
	cat /run/jobs/reply
}

# finish JOB PID: waits, and replies with the status and the output.
finish() {
	wait "$2"
	output "$1" $?
}

# running PID: replies with 1 or 0.
running() {
	if grep -qs '^State:.[^Z]' "/proc/$1/status"; then echo 1 0; else echo 0 0; fi
}

# signal PID NUMBER: a job that has only just started has no group yet.
signal() {
	kill "-$2" "-$1" 2> /dev/null || kill "-$2" "$1" 2> /dev/null
	echo 0 0
}

exec < /dev/ttyS1 > /dev/ttyS1
stty raw -echo clocal 115200
set +e
echo 0 0
while read -r request; do
	eval "$request"
done
