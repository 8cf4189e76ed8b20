# What a stage in scripts/stages can use. Sourced by test.sh, which sets the variables below.
#
# Each result is a line "PASSED FAILED NAME" in the file $results. A stage goes on after a failed
# check; any other command that fails ends it, and counts as a failure.
# shellcheck shell=bash disable=SC2154

# record PASSED FAILED NAME
record() { echo "$1 $2 $stage: ${*:3}" >> "$results"; }

# check NAME COMMAND...: one test, which passes if the command does.
check() {
	if "${@:2}"; then
		record 1 0 "$1"
		echo "ok     $1"
	else
		record 0 1 "$1"
		echo "FAILED $1"
	fi
}

# Ends the stage under --quick.
full_tier_only() { [[ $quick == no ]] || exit 0; }

# variant FOLDER CONFIGURE_OPTION...: the rest of the stage uses that build.
variant() {
	export PENSTOCK_BUILD=$1
	./configure --build-dir="$1" "${@:2}"
}

build() { make --silent --jobs "$jobs" BUILD="$PENSTOCK_BUILD" V=1 "$@"; }

# build_variant TARGET...: as `build`, and where build_variants_ahead leaves the stage.
build_variant() {
	build "$@"
	[[ ${is_ahead-} != yes ]] || exit 0
}

# Does the chosen stages' build_variant with the time that a stage has to spare. What fails here
# fails again in its own stage.
build_variants_ahead() {
	local file is_ahead=yes
	renice -n 19 -p $BASHPID
	for file in "${stages[@]}"; do
		grep -q '^build_variant ' "$file" || continue
		# shellcheck source=/dev/null
		(source "$file") || true
	done
} > /dev/null 2>&1

# in_parallel FUNCTION ARGUMENT...: calls it for each, a job to a core.
in_parallel() {
	local argument running=0
	for argument in "${@:2}"; do
		((running++ < jobs)) || wait -n
		"$1" "$argument" &
	done
	wait
}

# Counts the tests in CUnit's summary. A program that fails without one counts as one failure.
run_unit_program() {
	local log=$scratch/$1.log status=0 passed failed
	timeout 1200 "$PENSTOCK_BUILD/test/$1" > "$log" 2>&1 < /dev/null || status=$?
	read -r passed failed < <(awk '$1 == "tests" && NF == 6 { p += $4; f += $5 }
		END { print p + 0, f + 0 }' "$log")
	((failed > 0 || (status == 0 && passed > 0))) || failed=1
	record "$passed" "$failed" "$1"
	if ((failed)); then
		cat "$log"
		echo "FAILED $1 (status $status)"
	else
		echo "ok     $1 ($passed)"
	fi
}

run_unit_tests() {
	local names
	mapfile -t names < <(basename -s .c test/unit/test_*.c)
	in_parallel run_unit_program "${names[@]}"
}

# run_pytest ARGUMENT...: a file's tests stay in one process, so that they can share a guest.
run_pytest() {
	local report=$scratch/pytest.xml status=0 total failed skipped selection=()
	[[ $quick == no ]] || selection=(-m "not slow and not soak")
	rm -f "$report"
	python3 -m pytest --quiet --numprocesses "$jobs" --dist loadfile --durations 5 \
		--junit-xml "$report" "${selection[@]}" "$@" || status=$?
	read -r total failed skipped < <(python3 - "$report" <<-'PYTHON'
		import sys, xml.etree.ElementTree as xml
		cases = list(xml.parse(sys.argv[1]).iter("testcase"))
		def having(*tags): return sum(any(part.tag in tags for part in case) for case in cases)
		print(len(cases), having("failure", "error"), having("skipped"))
	PYTHON
	)
	# A test that did not run has shown nothing.
	record $((total - failed - skipped)) $((failed + skipped)) "pytest $*"
	((status == 0 || failed > 0)) || record 0 1 "pytest $* ended with status $status"
}

# These spend most of their time waiting for a daemon, so there are three to a core. They share
# nothing, so a process that has finished takes over another's.
run_e2e_tests() { jobs=$((3 * jobs)) run_pytest test/e2e --dist worksteal "$@"; }
