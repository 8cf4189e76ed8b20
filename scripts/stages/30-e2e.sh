# the tests that drive the daemon; with --quick, not those marked slow
# shellcheck shell=bash

build tests
build_variants_ahead &
run_e2e_tests
wait
