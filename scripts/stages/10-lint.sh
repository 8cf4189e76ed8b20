# clang-format, the _wait rule, ruff, mypy, shellcheck and, except with --quick, clang-tidy
# shellcheck shell=bash disable=SC2154

c_files=() product_files=() tidy_targets=() python_files=() shell_files=() typed=no whole_tree=no
if ((${#files[@]} == 0)); then
	mapfile -t files < <(find configure .ci app include lib module scripts test -type f)
	whole_tree=yes
fi
for file in "${files[@]}"; do
	case $file in
	*.c) c_files+=("$file") && tidy_targets+=("$PENSTOCK_BUILD/obj/${file%.c}.tidy") ;;
	*.h) c_files+=("$file") ;;
	scripts/*.py) python_files+=("$file") && typed=yes ;;
	*.py) python_files+=("$file") ;;
	*.sh | configure | .ci/run) shell_files+=("$file") ;;
	esac
	[[ $file != *.[ch] || $file == test/* ]] || product_files+=("$file")
done
# That target leaves out the optional parts that this machine cannot compile.
[[ $whole_tree == no ]] || tidy_targets=(tidy)

pinned() { command -v "$1-14" || echo "$1"; }

if ((${#c_files[@]})); then
	[[ $fix == no ]] || "$(pinned clang-format)" -i "${c_files[@]}"
	check clang-format "$(pinned clang-format)" --dry-run --Werror "${c_files[@]}"
fi
((${#product_files[@]} == 0)) || check "the _wait rule" scripts/check_waits.py "${product_files[@]}"
if ((${#python_files[@]})); then
	if [[ $fix == yes ]]; then
		ruff check --quiet --fix-only "${python_files[@]}"
		ruff format --quiet "${python_files[@]}"
	fi
	check "ruff check" ruff check --quiet "${python_files[@]}"
	check "ruff format" ruff format --quiet --diff "${python_files[@]}"
fi
[[ $typed == no ]] || check mypy mypy --strict --no-error-summary scripts
((${#shell_files[@]} == 0)) || check shellcheck shellcheck --external-sources "${shell_files[@]}"
if [[ $quick == no ]] && ((${#tidy_targets[@]})); then
	check clang-tidy build --keep-going CLANG_TIDY="$(pinned clang-tidy)" "${tidy_targets[@]}"
fi
