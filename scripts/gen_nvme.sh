#!/bin/bash
# Prints a configuration that attaches the NVMe drives which setup.sh has taken.
set -euo pipefail
shopt -s nullglob
# shellcheck source=scripts/lib/pci.sh
source "$(dirname "$(realpath "$0")")/lib/pci.sh"

usage() {
	cat <<-USAGE
		usage: ${0##*/} [--json-with-subsystems] [-n COUNT]

		Prints the calls that attach each NVMe drive on vfio-pci or uio_pci_generic, as Nvme0,
		Nvme1 and so on, in the order of their addresses. PCI_ALLOWED and PCI_BLOCKED count as
		for setup.sh.

		--json-with-subsystems   a whole file for \`penstock -c\`, not only its bdev subsystem
		-n, --bdev-count COUNT   only the first COUNT drives
	USAGE
}

whole_file=no
wanted=
kind=
while (($#)); do
	case $1 in
	--mode=* | --bdev-count=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
	--json-with-subsystems) whole_file=yes ;;
	-n | --bdev-count)
		[[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a number of drives"
		wanted=$2 && shift
		;;
	--mode)
		[[ ${2:-} == local ]] || die "--mode can only be local: there is no NVMe over Fabrics"
		shift
		;;
	-h | --help) usage && exit ;;
	*) die "unknown option '$1'; see --help" ;;
	esac
	shift
done
check_addresses

count=0
calls=
for address in "$devices"/*; do
	address=${address##*/}
	if [[ $count != "$wanted" ]] && read_kind "$address" && [[ $kind == NVMe ]] &&
		is_allowed "$address" && is_ours "$address"; then
		calls+="${calls:+,}
    {
      \"method\": \"bdev_nvme_attach_controller\",
      \"params\": {\"name\": \"Nvme$count\", \"trtype\": \"PCIe\", \"traddr\": \"$address\"}
    }"
		count=$((count + 1))
	fi
done
((count >= ${wanted:-1})) ||
	die "$count NVMe drives are ready, not ${wanted:-1 or more}; run setup.sh first"

subsystem="{
  \"subsystem\": \"bdev\",
  \"config\": [$calls
  ]
}"
if [[ $whole_file == yes ]]; then
	echo "{\"subsystems\": [$subsystem]}"
else
	echo "$subsystem"
fi
