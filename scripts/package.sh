#!/bin/bash
# Builds a .deb for this machine's distribution, in build-package/, and prints its path.
# usage: scripts/package.sh
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib/packages.sh

(($# == 0)) || die "it takes no arguments"
umask 022
build="build-package"
root=$PWD/$build/debian/penstock

stage_files() {
	install_apt scripts/packages/build.apt <(./configure --list-packages)
	./configure --prefix=/usr --build-dir=$build
	rm -rf "$root"
	make --silent --jobs "$(nproc)" BUILD=$build V=1 install DESTDIR="$root"
	mv "$root"/usr/share/doc/penstock/{LICENSE,copyright}
	sed -i 's/](LICENSE)/](copyright)/' "$root/usr/share/doc/penstock/README.md"
	sed -i '1s|^#!/usr/bin/env python3|#!/usr/bin/python3|' "$root"/usr/bin/penstock-{rpc,top,qualify}
	local page
	for page in "$root"/usr/share/man/man8/penstock-*.8; do
		rm "$page" && ln -s penstock.8.gz "$page.gz"
	done
	gzip -9n "$root/usr/share/man/man8/penstock.8"
}

# Strips the programs, and prints the packages of the libraries that they need.
find_dependencies() (
	programs=()
	for program in "$PWD/$build"/bin/*; do programs+=("$root/usr/bin/${program##*/}"); done
	strip "${programs[@]}"
	cd $build
	printf 'Source: penstock\n\nPackage: penstock\nArchitecture: any\n' > debian/control
	dpkg-shlibdeps -O "${programs[@]}" | sed -n 's/^shlibs:Depends=//p'
)

write_control() {
	local libraries
	mkdir "$root/DEBIAN"
	libraries=$(find_dependencies)
	cat > "$root/DEBIAN/control" <<-CONTROL
		Package: penstock
		Version: $1
		Architecture: $(dpkg --print-architecture)
		Maintainer: The Penstock authors
		Installed-Size: $(du -sk "$root" | cut -f1)
		Depends: $libraries, python3, systemd | systemd-standalone-sysusers
		Recommends: qemu-utils, bash-completion
		Suggests: librbd1
		Section: admin
		Priority: optional
		Description: storage daemon that gives virtual machines their disks
		 Serves files, NVMe drives, thin volumes and Ceph images as vhost-user-blk,
		 vhost-user-scsi and vfio-user NVMe devices. It takes the flags, RPC methods
		 and configuration files of SPDK's vhost target.
	CONTROL
	install scripts/deb/postinst.sh "$root/DEBIAN/postinst"
	install scripts/deb/prerm.sh "$root/DEBIAN/prerm"
}

stage_files >&2
version=$($build/bin/penstock --version)
version=${version#* v}
write_control "$version"
package=$PWD/$build/penstock_${version}_$(dpkg --print-architecture).deb
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
