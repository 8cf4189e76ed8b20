# volume and NVMe I/O, guests that come and go, and take-overs, under ThreadSanitizer
# shellcheck shell=bash

full_tier_only
variant build-tsan --enable-tsan
build_variant all
run_pytest test/e2e/test_{two_reactors,vhost_churn,state_file,nvmf_tcp_hosts}.py \
	test/e2e/test_take_over.py::test_a_load_goes_on \
	test/e2e/test_take_over_failures.py::test_a_successor_fails --deselect \
	'test/e2e/test_take_over_failures.py::test_a_successor_fails[frozen' --dist worksteal
