#!/bin/bash
# Installs what is missing, builds the daemon and serves a file as a disk.
set -euo pipefail
caller_dir=$PWD
cd "$(dirname "$0")/.."
source scripts/lib/packages.sh

build=${PENSTOCK_BUILD:-build}
guest=no
image=

usage() {
	cat <<-USAGE
		usage: scripts/run.sh [IMAGE]   serve a raw image until Ctrl-C, and print QEMU's arguments
		       scripts/run.sh --guest   boot a small guest on a scratch disk, and check its data

		IMAGE defaults to $build/disk.img. If it does not exist, it is made: 1 GiB, sparse.
	USAGE
}

for argument; do
	case $argument in
	--guest) guest=yes ;;
	-h | --help) usage && exit ;;
	-*) die "unknown option '$argument'; see --help" ;;
	*)
		[[ -z $image ]] || die "give one image only"
		image=$(cd "$caller_dir" && realpath -m "$argument")
		;;
	esac
done
[[ $guest == no || -z $image ]] || die "--guest overwrites its disk, so it takes no image"

install_apt scripts/packages/build.apt
if [[ $guest == yes ]]; then
	install_apt scripts/packages/guest.apt
	ensure_apt_lists
fi
make --silent --jobs "$(nproc)" BUILD="$build"

folder=$(mktemp -d --tmpdir penstock.XXXXXX)
daemon=
finish() {
	if [[ -n $daemon ]]; then
		kill "$daemon" 2> /dev/null || true
		wait "$daemon" || true
	fi
	rm -rf "$folder"
}
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

[[ $guest == no ]] || image=$folder/disk.img
: "${image:=$(realpath "$build")/disk.img}"
[[ -e $image ]] || truncate --size 1G "$image"

"$build/bin/penstock" --protect -S "$folder" -r "$folder/rpc.sock" &
daemon=$!
rpc() {
	local reply
	reply=$(scripts/rpc.py -s "$folder/rpc.sock" "$@") || die "$reply"
}
rpc -r 50 framework_wait_init
rpc bdev_uring_create "$image" disk0 512
rpc vhost_create_blk_controller vhost.0 disk0

cat <<-TEXT

	Serving $image. To attach it, give QEMU:

	  -m 1G -object memory-backend-memfd,id=mem,size=1G,share=on -machine memory-backend=mem \\
	  -chardev socket,id=disk0,path=$folder/vhost.0 \\
	  -device vhost-user-blk-pci,chardev=disk0

TEXT
if [[ $guest == yes ]]; then
	PYTHONPATH=./test python3 -u -m guest.demo "$folder/vhost.0" "$image"
else
	echo "To look at it: scripts/rpc.py -s $folder/rpc.sock bdev_get_iostat"
	echo "Ctrl-C stops the daemon."
	wait "$daemon"
fi
