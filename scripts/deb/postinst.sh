#!/bin/sh
# A running daemon is left alone, so that its operator chooses the moment.
set -e
[ "$1" = configure ] || exit 0
systemd-sysusers penstock.conf
# Only a new installation gets --protect, since an older one's scripts may rely on what it refuses.
if [ -z "$2" ] && [ ! -e /var/lib/penstock/state.json ] &&
	! grep -qs PENSTOCK_PROTECT /etc/default/penstock; then
	printf '\n# Leave this empty to turn the guard rails off.\nPENSTOCK_PROTECT=--protect\n' \
		>> /etc/default/penstock
fi
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
if systemctl --quiet is-active penstock.service; then
	echo "The earlier Penstock is still running. 'systemctl reload penstock' is all it takes to"
	echo "replace it, and guests notice nothing. If it is too old for that, the reload says so."
fi
