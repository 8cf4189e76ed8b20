/* The command line of a program that calls app_run(): its own flags, and those that all share. */
#pragma once

#include <penstock/app.h>

#define FLAG_FIRST_LONG 256

struct flag {
	int key; /* its letter or, where it has none, FLAG_FIRST_LONG or more */
	const char *name;
	const char *value; /* what the help calls it; NULL if the flag takes none */
	const char *help;  /* NULL for one of SPDK's that is accepted and ignored */
};

struct command_line {
	const char *purpose;
	const struct flag *flags;
	size_t flag_count;
	/* The flag's name is put before the error. */
	int (*apply)(void *arg, int key, const char *value, struct error *err);
	void *arg;
};

/*
 * Adds to `app`, which has its name, and applies the flags for the log and for PCI at once. Returns
 * 0, an error, or FLAGS_ANSWERED where it has printed the help or the version.
 */
#define FLAGS_ANSWERED 1
int flags_parse(int argc, char **argv, const struct command_line *own, struct app_options *app,
		struct error *err);

/* Fails if anything that was printed on standard output has been lost. */
int flags_flush_output(struct error *err);
