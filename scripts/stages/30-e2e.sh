# the tests that drive the daemon; with --quick, not those marked slow
# shellcheck shell=bash

build tests
run_e2e_tests
