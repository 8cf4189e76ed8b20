# guests and controllers that come and go on two reactors, under ThreadSanitizer
# shellcheck shell=bash

full_tier_only
variant build-tsan --enable-tsan
build all
run_pytest test/e2e/test_vhost_churn.py test/e2e/test_state_file.py
