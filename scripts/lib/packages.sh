# Installs what the lists in scripts/packages name. Sourced, from the top of the checkout.
#
# An .apt list has a Debian package on each line; of `a|b`, the first that exists is taken.
# A .pip list is a requirements file, with every version pinned.
# shellcheck shell=bash

: "${PENSTOCK_CACHE:=${XDG_CACHE_HOME:-$HOME/.cache}/penstock}"

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

apt_get() {
	local sudo=()
	((EUID == 0)) || sudo=(sudo)
	"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=600 "$@"
}

# first_known 'a|b'
first_known() {
	local name
	for name in ${1//|/ }; do
		[[ $(LC_ALL=C apt-cache policy "$name") != *Candidate:\ [0-9]* ]] || break
	done
	echo "$name"
}

# install_apt LIST...: where nothing is missing, it needs neither root nor a network.
install_apt() {
	local installed wanted missing=() names=()
	if ! command -v apt-get > /dev/null; then
		echo "This is not Debian or Ubuntu: install the equivalents of $* yourself." >&2
		return
	fi
	installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p')
	while read -r wanted; do
		grep -qxF "${wanted//|/$'\n'}" <<< "$installed" || missing+=("$wanted")
	done < <(sed -E 's/#.*//; /^\s*$/d' "$@")
	((${#missing[@]})) || return 0

	echo "Installing ${missing[*]}"
	((EUID == 0)) || command -v sudo > /dev/null || die "there is no sudo; install them as root"
	# One unreachable third-party source need not stop us.
	apt_get update || true
	for wanted in "${missing[@]}"; do names+=("$(first_known "$wanted")"); done
	apt_get install --yes --no-install-recommends "${names[@]}" || die "could not install them"
}

# Guests' kernels come from apt, and container images ship without its lists.
ensure_apt_lists() {
	command -v apt-get > /dev/null || return 0
	[[ -n $(apt-cache pkgnames linux-image-) ]] || apt_get update
}

# use_venv LIST...: puts those Python tools on the PATH. Each set of pins has its own environment.
use_venv() {
	local venv
	venv=$PENSTOCK_CACHE/venv-$({ /usr/bin/python3 -V && cat "$@"; } | sha256sum | cut -c1-12)
	mkdir -p "$PENSTOCK_CACHE"
	(
		flock 9
		[[ ! -e $venv/complete ]] || exit 0
		echo "Installing the Python tools in $venv"
		/usr/bin/python3 -m venv --clear "$venv" &&
			"$venv/bin/pip" install --quiet "${@/#/--requirement=}" && touch "$venv/complete"
	) 9> "$venv.lock" || die "could not install the Python tools"
	PATH=$venv/bin:$PATH
}
