# shellcheck shell=bash
# Never found by itself: it needs the source of the very fio that will load it.
part_on_request fio "the fio engine" "--with-fio=DIR with fio's source"
probe_fio() {
	[[ -n $1 ]] || return 1
	[[ -f $1/fio.h ]] || die "--with-fio: $1 is not fio's source; 'apt-get source fio' fetches it"
	[[ -f $1/config-host.h ]] || die "--with-fio: run ./configure in $1 first"
	setting FIO_SOURCE "$(realpath "$1")"
}
