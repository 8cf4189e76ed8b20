# each libFuzzer target, briefly and from a fixed seed, under the sanitizers
# shellcheck shell=bash disable=SC2154

# Keeps the input of a finding in the build's folder. Give its path to the target to repeat it.
run_fuzzer() {
	local log=$scratch/$1.log options=(-seed=1 -max_total_time="${PENSTOCK_FUZZ_S:-5}")
	options+=(-len_control=0)
	# A long run has time to grow its inputs from short ones, which are several times as quick.
	[[ ! -v PENSTOCK_FUZZ_RUNS ]] || options=(-seed=1 -runs="$PENSTOCK_FUZZ_RUNS" -len_control=200)
	# Of two inputs that reach as far, the quicker is mutated more often.
	options+=(-entropic_scale_per_exec_time=1)
	[[ ! -f test/fuzz/$1.dict ]] || options+=(-dict="test/fuzz/$1.dict")
	if ! "$PENSTOCK_BUILD/fuzz/$1" "${options[@]}" -timeout=120 \
		-artifact_prefix="$PENSTOCK_BUILD/fuzz/$1-" > "$log" 2>&1; then
		tail -n 80 "$log"
		return 1
	fi
	grep '^Done [0-9]* runs' "$log"
}

check_fuzzer() { check "$1" run_fuzzer "$1"; }

full_tier_only
variant build-fuzz --enable-asan --enable-ubsan CC="$(command -v clang-14 || echo clang)" \
	CFLAGS=-fsanitize=fuzzer-no-link
export UBSAN_OPTIONS=print_stacktrace=1
build_variant fuzzers
mapfile -t names < <(compgen -G "test/fuzz/${PENSTOCK_FUZZ_TARGET:-*}.c" | xargs basename -s .c)
((${#names[@]})) || die "there is no fuzz target $PENSTOCK_FUZZ_TARGET"
in_parallel check_fuzzer "${names[@]}"
