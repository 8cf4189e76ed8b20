#!/bin/sh
# A running daemon is left alone: only its operator knows whether its guests can reconnect.
set -e
[ "$1" = configure ] || exit 0
systemd-sysusers penstock.conf
[ ! -d /run/systemd/system ] || systemctl daemon-reload
