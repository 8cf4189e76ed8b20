#!/bin/bash
# Installs what the tests need, runs the stages in scripts/stages, and prints the totals.
#
# A stage is a file NN-NAME.sh whose first line describes it. lib/stage.sh has its vocabulary.
# shellcheck disable=SC2034  # the stages read these variables
set -euo pipefail
caller_dir=$PWD
cd "$(dirname "$0")/.."
source scripts/lib/packages.sh
source scripts/lib/stage.sh

export PENSTOCK_BUILD=${PENSTOCK_BUILD:-build}
jobs=${PENSTOCK_JOBS:-$(nproc)}
quick=no
fix=no
files=()
stages=()

stage_name() { basename "$1" .sh | cut -d- -f2-; }

usage() {
	cat <<-USAGE
		usage: scripts/test.sh [--quick] [STAGE]...
		       scripts/test.sh [--quick] [--fix] lint [FILE]...
		       scripts/test.sh exec COMMAND...

		  --quick  leave out what is slow
		  --fix    format the files first
		  exec     run a command with the pinned Python tools: exec pytest test/e2e -k resize

		Stages (default: all of them):
	USAGE
	for file in scripts/stages/*.sh; do
		printf '  %-8s %s\n' "$(stage_name "$file")" "$(sed -n '1s/^# //p' "$file")"
	done
}

install_tools() {
	install_apt scripts/packages/*.apt <(./configure --list-packages)
	use_venv scripts/packages/*.pip
}

if [[ ${1-} == exec ]]; then
	(($# > 1)) || die "exec needs a command"
	install_tools
	cd "$caller_dir"
	exec "${@:2}"
fi
for argument; do
	case $argument in
	--quick) quick=yes ;;
	--fix) fix=yes ;;
	-h | --help) usage && exit ;;
	*)
		path=$(cd "$caller_dir" && realpath -m --relative-base="$OLDPWD" -- "$argument")
		if stage_file=$(compgen -G "scripts/stages/[0-9][0-9]-$argument.sh"); then
			stages+=("$stage_file")
		elif [[ -f $path && ${stages[*]} == *-lint.sh* ]]; then
			files+=("$path")
		else
			die "'$argument' is not an option, a stage or a file after 'lint'; see --help"
		fi
		;;
	esac
done
((${#stages[@]})) || stages=(scripts/stages/*.sh)

if [[ ${stages[*]} =~ -(e2e|guest).sh ]] && grep -qs -e --without- "$PENSTOCK_BUILD/configured"; then
	die "$PENSTOCK_BUILD was configured --without a part that is tested;" \
		"run ./configure again, or set PENSTOCK_BUILD to another folder"
fi

install_tools
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
results=$scratch/results
: > "$results"
set +e
for stage_file in "${stages[@]}"; do
	stage=$(stage_name "$stage_file")
	echo "== $stage (at $SECONDS s)"
	# Not `( ... ) || ...`, under which bash would ignore the stage's set -e.
	(
		set -e
		# shellcheck source=/dev/null
		source "$stage_file"
	)
	status=$?
	((status == 0)) || record 0 1 "stopped with status $status"
done

echo "== finished in $SECONDS s"
awk '{ passed += $1; failed += $2 }
	$2 { $1 = $2 = ""; print "FAILED" $0 }
	END { print passed + 0 " passed, " failed + 0 " failed"; exit failed || !passed }' "$results"
