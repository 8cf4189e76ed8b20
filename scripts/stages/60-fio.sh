# the fio engine, built against the source of the distribution's fio
# shellcheck shell=bash

full_tier_only
ensure_apt_lists
fio_source=$(PYTHONPATH=./test python3 -m fio.source)
variant build-fio --enable-debug --with-fio="$fio_source"
build all
run_pytest test/fio
