#!/bin/sh
# /var/lib/penstock stays, even after a purge: it may hold guests' disks.
set -e
find /usr/share/penstock -name __pycache__ -prune -exec rm -r {} +
[ "$1" != remove ] || [ ! -d /run/systemd/system ] || systemctl disable --now penstock.service
