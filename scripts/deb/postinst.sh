#!/bin/sh
# A running daemon is left alone: only its operator knows whether its guests can reconnect.
set -e
[ "$1" = configure ] || exit 0
systemd-sysusers penstock.conf
# Only a new installation gets --protect, since an older one's scripts may rely on what it refuses.
if [ -z "$2" ] && [ ! -e /var/lib/penstock/state.json ] &&
	! grep -qs PENSTOCK_PROTECT /etc/default/penstock; then
	printf '\n# Leave this empty to turn the guard rails off.\nPENSTOCK_PROTECT=--protect\n' \
		>> /etc/default/penstock
fi
[ ! -d /run/systemd/system ] || systemctl daemon-reload
