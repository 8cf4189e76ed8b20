# the CUnit tests
# shellcheck shell=bash

build tests
run_unit_tests
