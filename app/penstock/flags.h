/* The daemon's command line. */
#pragma once

#include <penstock/control.h>
#include <penstock/flags.h>

struct flags {
	struct app_options app;
	const char *socket_dir; /* NULL for the current folder */
	struct socket_access socket_access;
	bool no_rpc_server, wants_schema;
};

/* Returns as flags_parse() does. */
int daemon_flags_parse(int argc, char **argv, struct flags *flags, struct error *err);
