# shellcheck shell=bash
# Which PCI devices the scripts may consider. Nothing here changes anything.

devices=/sys/bus/pci/devices
PCI_ALLOWED=${PCI_ALLOWED:-}
PCI_BLOCKED=${PCI_BLOCKED:-}

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

# A mistyped address in PCI_BLOCKED must not leave its drive unprotected.
check_addresses() {
	local list word
	for list in PCI_ALLOWED PCI_BLOCKED; do
		for word in ${!list//,/ }; do
			[[ $word == none || ${word,,} =~ ^([0-9a-f]{4,}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]$ ]] ||
				die "$list: '$word' is not a PCI address such as 0000:5e:00.0"
		done
	done
}

# is_in ADDRESS LIST
is_in() {
	local word
	for word in ${2//,/ }; do
		[[ ${word,,} != "$1" && 0000:${word,,} != "$1" ]] || return 0
	done
	return 1
}

is_allowed() {
	! is_in "$1" "$PCI_BLOCKED" && { [[ -z $PCI_ALLOWED ]] || is_in "$1" "$PCI_ALLOWED"; }
}

# Sets $kind to NVMe or virtio, or fails for a device that we have no driver for.
read_kind() {
	local class vendor device
	read -r class < "$devices/$1/class"
	read -r vendor < "$devices/$1/vendor"
	read -r device < "$devices/$1/device"
	# shellcheck disable=SC2034 # the caller's
	case $class/$vendor/$device in
	0x010802/*) kind=NVMe ;;
	*/0x1af4/0x100[14] | */0x1af4/0x104[28]) kind=virtio ;;
	*) return 1 ;;
	esac
}

# Whether the daemon can reach a device through its present driver.
is_ours() {
	[[ $(link_name "$1" driver) =~ ^(vfio-pci|uio_pci_generic)$ ]]
}

# link_name ADDRESS LINK: where a link such as `driver` leads, or "none".
link_name() (
	if cd -P "$devices/$1/$2" 2> /dev/null; then echo "${PWD##*/}"; else echo none; fi
)

# says FILE TEXT: whether a file of sysfs exists, and holds that.
says() {
	local line
	{ read -r line < "$1"; } 2> /dev/null && [[ $line == "$2" ]]
}
