# Bash completion for penstock-rpc, which answers from its own table of commands.
# shellcheck shell=bash

_penstock_rpc() {
	mapfile -t COMPREPLY < <("$1" --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$2" 2> /dev/null)
}

complete -o default -F _penstock_rpc penstock-rpc
