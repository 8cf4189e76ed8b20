# shellcheck shell=bash disable=SC2154 # pci.sh sets $devices
# What uses a drive, and what stands between it and us. Nothing here changes anything.

# The sysfs folders of a device's disks and their partitions. With NVMe multipath, the disk that is
# used (nvme0n1) lies elsewhere than its hidden path through this device (nvme0c0n1).
disks_of() {
	local disk
	for disk in "$devices/$1"/{nvme/*/nvme*n*,virtio*/block/*,virtio*/host*/target*/*/block/*}; do
		disk=${disk##*/}
		[[ ! $disk =~ ^(nvme[0-9]+)c[0-9]+(n[0-9]+)$ ]] || disk=${BASH_REMATCH[1]}${BASH_REMATCH[2]}
		[[ ! -e /sys/block/$disk ]] || printf '%s\n' "/sys/block/$disk" "/sys/block/$disk/$disk"*
	done
}

# Those of the character devices that send commands to it.
controls_of() {
	local disk
	printf '%s\n' "$devices/$1"/{nvme/*,uio/*,virtio*/host*/target*/*/scsi_generic/*}
	for disk in $(disks_of "$1"); do
		[[ ! -e /sys/class/nvme-generic/ng${disk##*/nvme} ]] ||
			echo "/sys/class/nvme-generic/ng${disk##*/nvme}"
	done
}

# One line for each open device node: "b 103:1 /proc/PID/fd/N", in hexadecimal. Numbers, unlike
# names, are the same inside a container. Processes may end meanwhile.
open_nodes() {
	find /proc/[0-9]*/fd -maxdepth 1 -lname '/dev/*' -exec stat -L -c '%.1F %t:%T %n' {} + \
		2> /dev/null || true
}

# opener_of NODES TYPE FOLDER: prints who has the device of that sysfs folder open, or fails.
opener_of() {
	local major minor
	[[ -e $3/dev ]] && IFS=: read -r major minor < "$3/dev" || return 1
	printf -v major '%s %x:%x' "$2" "$major" "$minor"
	[[ $1 =~ $major\ /proc/([0-9]+) ]] && echo "${3##*/} is open in process ${BASH_REMATCH[1]}"
}

# The kernel refuses this while anything in it holds the disk or a partition: a file system in any
# mount namespace, swap, RAID or device-mapper. Any other failure counts as use too.
can_open_alone() {
	python3 -IS -c 'import os, sys; os.open(sys.argv[1], os.O_EXCL)' "$1" 2> /dev/null
}

# Prints why a device that the kernel drives must be left alone, or nothing.
kernel_use() {
	local nodes folder node place driver
	nodes=$(open_nodes)
	for folder in $(controls_of "$1"); do
		! opener_of "$nodes" c "$folder" || return 0
	done
	# Under any other driver it has no disks, so neither its users nor its data would show.
	driver=$(link_name "$1" driver)
	if [[ ! $driver =~ ^(none|nvme|virtio-pci)$ ]] && ! is_in "$1" "$PCI_ALLOWED"; then
		echo "it is bound to $driver; name the drive in PCI_ALLOWED to take it" && return
	fi
	for folder in $(disks_of "$1"); do
		node=/dev/${folder##*/}
		if place=$(findmnt --noheadings --first-only --output TARGET --source "$node"); then
			echo "$node is mounted on $place" && return
		elif grep -qsx "$node" /dev/null /sys/block/loop*/loop/backing_file; then
			echo "$node backs a loop device" && return
		fi
		! opener_of "$nodes" b "$folder" || return 0
	done
	for folder in $(disks_of "$1"); do
		node=/dev/${folder##*/}
		if [[ ! -e $folder/partition ]] && ! can_open_alone "$node"; then
			echo "$node is held, as by a mount, swap, RAID or LVM" && return
		elif ! is_in "$1" "$PCI_ALLOWED" && blkid --probe "$node" &> /dev/null; then
			echo "$node holds data; name the drive in PCI_ALLOWED to take it" && return
		fi
	done
}

# The same, for a device on vfio-pci or uio_pci_generic.
our_use() {
	local nodes folder
	is_ours "$1" || return 0
	nodes=$(open_nodes)
	for folder in /sys/class/vfio/{,noiommu-}"$(link_name "$1" iommu_group)" \
		"$devices/$1"/{vfio-dev,uio}/*; do
		! opener_of "$nodes" c "$folder" > /dev/null ||
			{ echo "process ${BASH_REMATCH[1]} has it attached" && return; }
	done
}

allows_no_iommu() {
	says /sys/module/vfio/parameters/enable_unsafe_noiommu_mode Y
}

# VFIO's no-IOMMU mode makes up a group.
has_iommu() {
	[[ -e $devices/$1/iommu_group ]] && ! says "$devices/$1/iommu_group/name" vfio-noiommu
}

# Its DMA and interrupts then come in the name of the VMD device, which the kernel drives.
is_behind_vmd() {
	local folder
	folder=$(cd -P "$devices/$1" && echo "$PWD")
	while folder=${folder%/*} && [[ -n $folder ]]; do
		[[ ! -L $folder/driver || $(readlink "$folder/driver") != */vmd ]] || return 0
	done
	return 1
}

# Whether the kernel's driver has the drive running, or gets it to within 30 s.
is_live_soon() {
	local state
	for _ in {1..300}; do
		[[ $(link_name "$1" driver) == nvme ]] || return 1
		for state in "$devices/$1"/nvme/*/state; do
			! says "$state" live || return 0
		done
		sleep 0.1
	done
	return 1
}

# Known only while the kernel drives it.
serial_of() {
	local file serial=
	for file in "$devices/$1"/nvme/*/serial; do read -r serial < "$file"; done
	echo "${serial//[^[:graph:]]/}"
}

any_use() {
	local use
	use=$(kernel_use "$1")
	echo "${use:-$(our_use "$1")}"
}
