#!/bin/bash
# Reserves huge pages, and moves drives between the kernel's drivers and vfio-pci.
# A drive that anything uses is never taken, in either direction.
# shellcheck disable=SC2317 # for_each_wanted calls functions by name
set -euo pipefail
shopt -s nullglob
# shellcheck source=scripts/lib/pci.sh
source "$(dirname "$(realpath "$0")")/lib/pci.sh"

TARGET_USER=${TARGET_USER:-${SUDO_USER:-}}
kind=
failed=0

usage() {
	cat <<-USAGE
		usage: ${0##*/} [config|status|reset]

		config   reserve huge pages, and bind idle NVMe drives to vfio-pci (the default)
		status   show huge pages and drives
		reset    give the drives back to the kernel

		PCI_ALLOWED   only these addresses, such as "0000:5e:00.0 0000:5f:00.0", or "none".
		              A virtio disk, a drive with a file system or partitions on it, or one
		              on a driver such as uio_pci_generic, is taken only if it is named here.
		PCI_BLOCKED   never these addresses
		TARGET_USER   who may use the drives and the huge pages; by default who ran sudo
		HUGEMEM       MiB of huge pages to have at least; 2048 by default
		NRHUGE        the same as a number of pages
		HUGENODE      NUMA nodes that each get that much: "0,1", or "nodes_hp[0]=512,1" in pages
		SKIP_HUGE     "yes" leaves huge pages alone
	USAGE
}

complain() {
	echo "$*" >&2
	failed=1
}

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

# The same, for a device on vfio-pci.
vfio_use() {
	local nodes folder
	nodes=$(open_nodes)
	for folder in "/sys/class/vfio/$(link_name "$1" iommu_group)" "$devices/$1"/vfio-dev/*; do
		! opener_of "$nodes" c "$folder" > /dev/null ||
			{ echo "process ${BASH_REMATCH[1]} has it attached" && return; }
	done
}

# rebind ADDRESS DRIVER: with no driver, the kernel chooses its own.
rebind() {
	local old
	old=$(link_name "$1" driver)
	echo "$2" > "$devices/$1/driver_override"
	[[ $old == none ]] || echo "$1" > "$devices/$1/driver/unbind"
	echo "$1" > /sys/bus/pci/drivers_probe
	echo "$1 ($kind): $old -> $(link_name "$1" driver)"
}

take() {
	local use
	if [[ ! -e $devices/$1/iommu_group ]]; then
		complain "$1 ($kind): left alone: it is behind no IOMMU. Turn on VT-d or AMD-Vi in the" \
			"firmware, and boot with intel_iommu=on on an Intel machine."
		return
	fi
	if [[ $(link_name "$1" driver) != vfio-pci ]]; then
		use=$(kernel_use "$1")
		[[ -z $use ]] || { echo "$1 ($kind): left alone: $use" && return; }
		[[ -d /sys/bus/pci/drivers/vfio-pci ]] || modprobe vfio-pci ||
			die "this kernel has no vfio-pci module"
		rebind "$1" vfio-pci
	fi
	if [[ $(link_name "$1" driver) != vfio-pci ]]; then
		complain "$1 ($kind): vfio-pci refused it; see the kernel's log"
		rebind "$1" ""
	elif [[ -n $TARGET_USER ]]; then
		chown "$TARGET_USER" "/dev/vfio/$(link_name "$1" iommu_group)"
	fi
}

check_group() {
	local other driver
	[[ $(link_name "$1" driver) == vfio-pci ]] || return 0
	for other in "$devices/$1"/iommu_group/devices/*; do
		driver=$(link_name "${other##*/}" driver)
		[[ $driver =~ ^(none|vfio-pci|pci-stub|pcieport|shpchp)$ ]] ||
			complain "$1 ($kind): cannot be used while $driver has ${other##*/}, which is in its" \
				"IOMMU group. Unbind that, or move the drive to another slot."
	done
}

give_back() {
	local use
	[[ $(link_name "$1" driver) == vfio-pci ]] || return 0
	use=$(vfio_use "$1")
	if [[ -n $use ]]; then
		complain "$1 ($kind): left alone: $use"
		return
	fi
	[[ $kind != NVMe ]] || modprobe --quiet nvme || true
	rebind "$1" ""
}

# for_each_wanted FUNCTION
for_each_wanted() {
	local address
	for address in "$devices"/*; do
		address=${address##*/}
		if read_kind "$address" && is_allowed "$address" &&
			{ [[ $kind == NVMe || $1 == give_back ]] || is_in "$address" "$PCI_ALLOWED"; }; then
			"$1" "$address"
		fi
	done
}

# reserve FILE PAGES: never fewer than there are, since guests may be counting on them.
reserve() {
	[[ $2 =~ ^(0|[1-9][0-9]*)$ ]] || die "'$2' is not a number of huge pages"
	[[ -e $1 ]] || die "HUGENODE names a node that does not exist: there is no $1"
	(($(< "$1") >= $2)) || echo "$2" > "$1"
	(($(< "$1") >= $2)) ||
		complain "Only $(< "$1") of $2 huge pages could be reserved. Lower HUGEMEM, or reserve" \
			"them at boot with hugepages=$2."
}

reserve_huge_pages() {
	local page_kib pages entry entries mount
	page_kib=$(awk '/^Hugepagesize:/ { print $2 }' /proc/meminfo)
	[[ -n $page_kib ]] || die "this kernel has no huge pages; set SKIP_HUGE=yes"
	[[ ${HUGEMEM:=2048} =~ ^(0|[1-9][0-9]*)$ ]] || die "HUGEMEM: '$HUGEMEM' is not a number of MiB"
	pages=${NRHUGE:-$(((HUGEMEM * 1024 + page_kib - 1) / page_kib))}
	IFS=, read -ra entries <<< "${HUGENODE:-}"
	((${#entries[@]})) || reserve /proc/sys/vm/nr_hugepages "$pages"
	for entry in "${entries[@]}"; do
		[[ $entry =~ ^([0-9]+)$ || $entry =~ ^nodes_hp\[([0-9]+)\]=([0-9]+)$ ]] ||
			die "HUGENODE: '$entry' is neither a node nor nodes_hp[NODE]=PAGES"
		reserve "/sys/devices/system/node/node${BASH_REMATCH[1]}/hugepages/hugepages-${page_kib}kB/nr_hugepages" \
			"${BASH_REMATCH[2]:-$pages}"
	done

	if ! mount=$(findmnt --noheadings --first-only --output TARGET --types hugetlbfs); then
		mount=/dev/hugepages
		mkdir -p $mount
		mount -t hugetlbfs hugetlbfs $mount
	fi
	[[ -z $TARGET_USER ]] || chown "$TARGET_USER" "$mount"
}

config() {
	[[ -z $TARGET_USER ]] || id "$TARGET_USER" &> /dev/null ||
		die "TARGET_USER: there is no user '$TARGET_USER'"
	local tool
	for tool in python3 findmnt blkid; do
		command -v $tool > /dev/null || die "install $tool, which is needed to see what is in use"
	done
	[[ ${SKIP_HUGE:-} == yes ]] || reserve_huge_pages
	for_each_wanted take
	for_each_wanted check_group
	[[ ${TARGET_USER:-root} == root ]] ||
		echo "$TARGET_USER needs a memlock limit above the guests' memory: LimitMEMLOCK=infinity" \
			"for a service, or '$TARGET_USER - memlock unlimited' in /etc/security/limits.conf."
}

status() {
	local folder node address disks row='%-7s %-13s %-5s %-6s %-12s %s\n'
	for folder in /sys/devices/system/node/node*/hugepages/hugepages-*; do
		node=${folder%/hugepages/*}
		echo "${node##*/}: $(< "$folder/free_hugepages") of $(< "$folder/nr_hugepages")" \
			"huge pages of ${folder##*-} are free"
	done
	# shellcheck disable=SC2059 # one format for every row
	printf "\n$row" Type Address NUMA IOMMU Driver Disks
	for folder in "$devices"/*; do
		address=${folder##*/}
		read_kind "$address" || continue
		disks=$(disks_of "$address" | sed 's|.*/||' | paste -sd ' ')
		# shellcheck disable=SC2059
		printf "$row" "$kind" "$address" "$(cat "$folder/numa_node" 2> /dev/null || echo -1)" \
			"$(link_name "$address" iommu_group)" "$(link_name "$address" driver)" "${disks:--}"
	done
}

(($# <= 1)) || die "give one of config, status and reset"
check_addresses
case ${1:-config} in
help | -h | --help) usage ;;
status) status ;;
config | reset)
	((EUID == 0)) || die "${1:-config} needs root; use sudo"
	if [[ ${1:-} == reset ]]; then for_each_wanted give_back; else config; fi
	;;
*) die "unknown mode '$1'; see --help" ;;
esac
exit $failed
