# unit and e2e again, but for soak tests, under AddressSanitizer and UndefinedBehaviorSanitizer
# shellcheck shell=bash

full_tier_only
variant build-asan --enable-asan --enable-ubsan
export UBSAN_OPTIONS=print_stacktrace=1
build_variant tests
run_unit_tests
run_e2e_tests -m "not soak"
