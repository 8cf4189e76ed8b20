# volume and NVMe I/O, and guests that come and go, on two reactors under ThreadSanitizer
# shellcheck shell=bash

full_tier_only
variant build-tsan --enable-tsan
build_variant all
run_pytest test/e2e/test_{two_reactors,vhost_churn,state_file,nvmf_tcp_hosts}.py --dist worksteal
