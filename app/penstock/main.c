/* The daemon. */
#include "flags.h"

#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <penstock/vhost.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

/* Until app_run() takes the signals over, nothing has been started that would need stopping. */
static void leave(int signal_number)
{
	(void)signal_number;
	_exit(EXIT_SUCCESS);
}

/* Each queue of each guest takes descriptors, and the usual soft limit is 1,024. */
static void raise_file_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	if (setrlimit(RLIMIT_NOFILE, &limit))
		log_warning("cannot raise the limit on open files: %m");
}

static int serve(const struct flags *flags, struct error *err)
{
	/* A write that would raise one of these fails instead. */
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	signal(SIGINT, leave);
	signal(SIGTERM, leave);
	raise_file_limit();
	if (flags->socket_dir)
		vhost_set_socket_dir(flags->socket_dir);
	return app_run(&flags->app, err);
}

static void print_schema(void)
{
	json_auto_t *schema = rpc_schema();

	json_dumpf(schema, stdout, JSON_INDENT(2));
	putchar('\n');
}

static int act(const struct flags *flags, struct error *err)
{
	switch (flags->action) {
	case ACTION_SERVE:
		return serve(flags, err);
	case ACTION_HELP:
		flags_print_help();
		break;
	case ACTION_VERSION:
		puts("Penstock v" PENSTOCK_VERSION);
		break;
	case ACTION_SCHEMA:
		print_schema();
		break;
	}
	return fflush(stdout) || ferror(stdout) ? error_set(err, -EIO, "cannot print: %m") : 0;
}

int main(int argc, char **argv)
{
	struct flags flags;
	struct error err;

	if (flags_parse(argc, argv, &flags, &err) || act(&flags, &err)) {
		log_error("%s", err.message);
		return EXIT_FAILURE;
	}
	return EXIT_SUCCESS;
}
