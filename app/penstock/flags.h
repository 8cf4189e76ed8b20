/* The daemon's command line. */
#pragma once

#include <penstock/app.h>

struct flags {
	enum { ACTION_SERVE, ACTION_HELP, ACTION_VERSION, ACTION_SCHEMA } action;
	struct app_options app;
	const char *socket_dir; /* NULL for the current folder */
};

/* Applies the flags for the log at once. */
int flags_parse(int argc, char **argv, struct flags *flags, struct error *err);
void flags_print_help(void);
