# the tests with a guest in QEMU
# shellcheck shell=bash

full_tier_only
ensure_apt_lists
build tests
run_pytest test/guest
