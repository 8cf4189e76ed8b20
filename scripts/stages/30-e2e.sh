# the tests that drive the daemon; with --quick, not those marked slow
# shellcheck shell=bash

build tests
run_pytest test/e2e
