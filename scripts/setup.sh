#!/bin/bash
# Reserves huge pages, and moves drives between the kernel's drivers and vfio-pci or UIO.
# A drive that anything uses is never taken, in either direction.
# shellcheck disable=SC2317 # for_each_wanted calls functions by name
set -euo pipefail
shopt -s nullglob
# shellcheck source=scripts/lib/pci.sh
source "$(dirname "$(realpath "$0")")/lib/pci.sh"
# shellcheck source=scripts/lib/drive_use.sh
source "$(dirname "$(realpath "$0")")/lib/drive_use.sh"

is_user_given=${TARGET_USER:-}
TARGET_USER=${TARGET_USER:-${SUDO_USER:-}}
DRIVER_OVERRIDE=${DRIVER_OVERRIDE:-}
PERSIST=${PERSIST:-}
records=/etc/penstock/drives
serials=/run/penstock-serials
kind=
chosen=
failed=0

usage() {
	cat <<-USAGE
		usage: ${0##*/} [config|status|reset|restore]

		config   reserve huge pages, and bind idle NVMe drives to vfio-pci or, with no IOMMU, to
		         uio_pci_generic (the default)
		status   show huge pages and drives
		reset    give the drives back to the kernel, for good
		restore  after a reboot, take the drives of PERSIST again; penstock-drives.service runs it

		PCI_ALLOWED   only these addresses, such as "0000:5e:00.0 0000:5f:00.0", or "none".
		              A virtio disk, a drive with a file system or partitions on it, or one
		              on a driver such as uio_pci_generic, is taken only if it is named here.
		PCI_BLOCKED   never these addresses
		TARGET_USER   who may use the drives and the huge pages; by default who ran sudo
		PERSIST       "yes" notes the drives in $records, for restore. That is the
		              default with TARGET_USER=penstock. "no" leaves those notes as they are.
		DRIVER_OVERRIDE  vfio-pci or uio_pci_generic, in place of the choice above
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

# rebind ADDRESS DRIVER: with no driver, the kernel chooses its own.
rebind() {
	local old
	old=$(link_name "$1" driver)
	echo "$2" > "$devices/$1/driver_override"
	[[ $old == none ]] || echo "$1" > "$devices/$1/driver/unbind"
	echo "$1" > /sys/bus/pci/drivers_probe
	echo "$1 ($kind): $old -> $(link_name "$1" driver)"
}

# remember ADDRESS SERIAL: with the settings of this run. A drive that is ours shows no serial, so
# every run keeps that for a later one.
remember() {
	local record=$records/$1 serial=$2 name
	if [[ -n $serial ]]; then
		{ mkdir -p "$serials" && echo "$serial" > "$serials/$1"; } 2> /dev/null || true
	elif [[ -e $serials/$1 ]]; then
		serial=$(< "$serials/$1")
	fi
	[[ $PERSIST == yes ]] || return 0
	[[ -n $serial || ! -e $record ]] || serial=$(sed -n 's/^serial=//p' "$record")
	[[ -n $serial || $kind != NVMe ]] ||
		echo "$1 ($kind): Only the kernel's driver shows its serial number, so after a reboot any" \
			"drive of its model would be taken in its place. Run '${0##*/} reset', and then this again."
	mkdir -p "$records"
	{
		echo "serial=$serial"
		echo "ids=$(ids_of "$1")"
		for name in TARGET_USER DRIVER_OVERRIDE HUGEMEM NRHUGE HUGENODE SKIP_HUGE; do
			[[ -z ${!name:-} || ($name == TARGET_USER && -z $is_user_given) ]] ||
				echo "$name=${!name}"
		done
	} > "$records/.$1"
	sync "$records/.$1"
	mv "$records/.$1" "$record"
}

ids_of() {
	echo "$(< "$devices/$1/vendor"):$(< "$devices/$1/device")"
}

# Addresses shift when cards come and go, so only the very drive that was noted is taken again.
is_noted_drive() {
	local serial
	serial=$(sed -n 's/^serial=//p' "$records/$1")
	[[ -e $devices/$1 && $(ids_of "$1") == "$(sed -n 's/^ids=//p' "$records/$1")" ]] || return 1
	[[ -n $serial ]] && ! is_ours "$1" || return 0
	[[ $(link_name "$1" driver) != none ]] || modprobe --quiet nvme || true
	is_live_soon "$1" || true
	[[ $(serial_of "$1") == "$serial" ]]
}

# group_of ADDRESS LIST: the drive, and those in the list that must be taken together with it.
group_of() {
	local other
	echo -n "$1"
	for other in "$devices/$1"/iommu_group/devices/*; do
		! is_in "${other##*/}" "$2" || echo -n " ${other##*/}"
	done
}

restore() {
	local record address found=() settings group tried=
	for record in "$records"/*; do
		address=${record##*/}
		if is_noted_drive "$address"; then
			found+=("$address")
		else
			complain "$address: the drive that $record describes is not there. If it has moved," \
				"run ${0##*/} for its new address, and delete that file."
		fi
	done
	for address in "${found[@]}"; do
		! is_in "$address" "$tried" || continue
		group=$(group_of "$address" "${found[*]}")
		tried+=" $group"
		mapfile -t settings < <(grep -E '^[A-Z_]+=' "$records/$address")
		env "${settings[@]}" PERSIST=no PCI_ALLOWED="$group" "$BASH" "$0" || failed=1
		is_ours "$address" || failed=1
	done
}

driver_for() {
	if [[ -n $DRIVER_OVERRIDE ]]; then
		echo "$DRIVER_OVERRIDE"
	elif has_iommu "$1" || allows_no_iommu; then
		echo vfio-pci
	else
		echo uio_pci_generic
	fi
}

# driver_obstacle ADDRESS DRIVER: prints why that driver would not do, or nothing.
driver_obstacle() {
	local advice="Turn on VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on on an Intel"
	if has_iommu "$1"; then
		[[ $2 == vfio-pci ]] || says "$devices/$1/iommu_group/type" identity ||
			echo "its IOMMU would block it under $2; leave DRIVER_OVERRIDE out"
	elif [[ $kind != NVMe ]]; then
		echo "it is behind no IOMMU. $advice machine."
	elif [[ $2 == vfio-pci ]] && ! allows_no_iommu; then
		echo "it is behind no IOMMU, and VFIO's enable_unsafe_noiommu_mode is off. $advice machine."
	elif [[ ${TARGET_USER:-root} != root && -n $is_user_given ]]; then
		echo "it is behind no IOMMU, so only root can drive it; leave TARGET_USER out"
	fi
}

# Adds the drive to $chosen if nothing about the drive itself is in the way.
choose() {
	local use driver
	driver=$(driver_for "$1")
	use=$(driver_obstacle "$1" "$driver")
	if is_behind_vmd "$1"; then
		echo "$1 ($kind): left alone: it is behind Intel VMD, where only the kernel can drive it." \
			"Turn VMD off in the firmware, or use a file bdev."
		! is_in "$1" "$PCI_ALLOWED" || failed=1
	elif [[ -n $use ]]; then
		complain "$1 ($kind): left alone: $use"
	else
		[[ $(link_name "$1" driver) == "$driver" ]] || use=$(any_use "$1")
		if [[ -z $use ]]; then chosen+=" $1"; else echo "$1 ($kind): left alone: $use"; fi
	fi
}

# VFIO opens no device of a group in which the kernel drives another. Prints why, or nothing.
group_obstacle() {
	local other driver
	for other in "$devices/$1"/iommu_group/devices/*; do
		other=${other##*/}
		driver=$(link_name "$other" driver)
		[[ $driver =~ ^(none|vfio-pci|pci-stub|pcieport|shpchp)$ ]] || is_in "$other" "$chosen" || {
			echo "$driver has $other, which is in its IOMMU group. Unbind that, or move the drive" \
				"to another slot."
			return
		}
	done
}

warn_of_no_iommu() {
	echo "$1 ($kind): There is no IOMMU, so nothing keeps a faulty drive or daemon from writing" \
		"anywhere in memory. The daemon must run as root, with huge pages, and copies all guests' data."
	[[ $2 == vfio-pci ]] || echo "$1 ($kind): It gets no interrupts, so it is polled by a timer."
}

take() {
	local driver serial use='' node
	is_in "$1" "$chosen" || return 0
	driver=$(driver_for "$1")
	serial=$(serial_of "$1")
	[[ $driver != vfio-pci ]] || use=$(group_obstacle "$1")
	if [[ -n $use ]]; then
		complain "$1 ($kind): left alone: $use"
		return
	fi
	if [[ $(link_name "$1" driver) != "$driver" ]]; then
		[[ -d /sys/bus/pci/drivers/$driver ]] || modprobe "$driver" ||
			die "this kernel has no $driver module"
		rebind "$1" "$driver"
		# Closing it turns bus mastering off, by which the daemon sees that nobody drives it.
		for node in "$devices/$1"/uio/*; do : < "/dev/${node##*/}"; done
	fi
	if [[ $(link_name "$1" driver) != "$driver" ]]; then
		complain "$1 ($kind): $driver refused it; see the kernel's log"
		rebind "$1" ""
		return
	fi
	if [[ $driver != vfio-pci ]] || ! has_iommu "$1"; then
		warn_of_no_iommu "$1" "$driver"
	elif [[ -n $TARGET_USER ]]; then
		chown "$TARGET_USER" "/dev/vfio/$(link_name "$1" iommu_group)"
	fi
	remember "$1" "$serial"
}

give_back() {
	local use mount left=()
	if is_ours "$1"; then
		use=$(our_use "$1")
		if [[ -n $use ]]; then
			complain "$1 ($kind): left alone: $use"
			return
		fi
		[[ $kind != NVMe ]] || modprobe --quiet nvme || true
		rebind "$1" ""
	fi
	rm -f "$serials/$1"
	[[ $PERSIST == no ]] || rm -f "$records/$1"
	# A killed daemon with no IOMMU leaves its memory in files, until the drive has been reset.
	while read -r mount; do
		left+=("$mount/penstock-$1-"*)
	done < <(findmnt --noheadings --list --output TARGET --types hugetlbfs)
	((!${#left[@]})) || ! is_live_soon "$1" || rm -f "${left[@]}"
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
		mkdir -p "$mount"
		mount -t hugetlbfs hugetlbfs "$mount"
	fi
	[[ -z $TARGET_USER ]] || chown "$TARGET_USER" "$mount"
}

config() {
	[[ -z $TARGET_USER ]] || id "$TARGET_USER" &> /dev/null ||
		die "TARGET_USER: there is no user '$TARGET_USER'"
	local tool
	for tool in python3 findmnt blkid; do
		command -v "$tool" > /dev/null || die "install $tool, which is needed to see what is in use"
	done
	[[ $DRIVER_OVERRIDE =~ ^(|vfio-pci|uio_pci_generic)$ ]] ||
		die "DRIVER_OVERRIDE: '$DRIVER_OVERRIDE' is neither vfio-pci nor uio_pci_generic"
	[[ $TARGET_USER != penstock ]] || PERSIST=${PERSIST:-yes}
	[[ ${SKIP_HUGE:-} == yes ]] || reserve_huge_pages
	for_each_wanted choose
	for_each_wanted take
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

(($# <= 1)) || die "give one of config, status, reset and restore"
[[ $PERSIST =~ ^(|yes|no)$ ]] || die "PERSIST: '$PERSIST' is neither yes nor no"
check_addresses
case ${1:-config} in
help | -h | --help) usage ;;
status) status ;;
config | reset | restore)
	((EUID == 0)) || die "${1:-config} needs root; use sudo"
	if [[ ${1:-} == reset ]]; then for_each_wanted give_back; else "${1:-config}"; fi
	;;
*) die "unknown mode '$1'; see --help" ;;
esac
exit $failed
