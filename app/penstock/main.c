/* The daemon. */
#include "flags.h"

#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <penstock/vhost.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

/* Until app_run() takes the signals over, nothing has been started that would need stopping. */
static void leave(int signal_number)
{
	(void)signal_number;
	_exit(EXIT_SUCCESS);
}

static int serve(const struct flags *flags, struct error *err)
{
	log_never_block();
	signal(SIGINT, leave);
	signal(SIGTERM, leave);
	listener_set_guest_access(flags->socket_access);
	if (flags->socket_dir)
		vhost_set_socket_dir(flags->socket_dir);
	return app_run(&flags->app, err);
}

static int print_schema(struct error *err)
{
	json_auto_t *schema = rpc_schema();

	json_dumpf(schema, stdout, JSON_INDENT(2));
	putchar('\n');
	return flags_flush_output(err);
}

int main(int argc, char **argv)
{
	struct flags flags;
	struct error err;
	int rc = daemon_flags_parse(argc, argv, &flags, &err);

	if (!rc)
		rc = flags.wants_schema ? print_schema(&err) : serve(&flags, &err);
	if (rc < 0)
		log_error("%s", err.message);
	return rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
