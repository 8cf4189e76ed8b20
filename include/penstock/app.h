/*
 * The life of a program that runs Penstock's block layer: the daemon, or a tool that loads a
 * configuration file into its own process.
 */
#pragma once

#include <penstock/reactor.h>

#define PENSTOCK_VERSION "0.1.0"

/* The release of SPDK whose flags, methods and replies we follow. */
#define SPDK_INTERFACE_MAJOR 26
#define SPDK_INTERFACE_MINOR 5

/* Short of a guest's usual 30 s, since a successor serves nobody until the stop is over. */
#define APP_STOP_TIMEOUT_S 20

/* For a take-over that fails. Front ends' messages wait thrice this, and QEMU gives up after 5 s.
 */
#define APP_TAKE_OVER_PAUSE_MS 1000
#define APP_MAX_TAKE_OVER_PAUSE_MS 60000

/* All but the name may be left zero. */
struct app_options {
	const char *name;
	struct reactor_options reactors; /* with no cores, the first that the process may use */
	bool no_huge;
	const char *config_path;
	bool skip_config_errors;
	const char *state_path; /* once this file exists, it is loaded instead of `config_path` */
	const char *rpc_socket;
	bool wait_for_rpc; /* stay in the start-up phase until framework_start_init */
	const char *pid_path;
	bool stop_on_signals;	 /* SIGINT and SIGTERM, which stay blocked afterwards */
	unsigned stop_timeout_s; /* 0: APP_STOP_TIMEOUT_S */

	/* From the daemon at `rpc_socket`. An attempt that may succeed later runs `argv` again. */
	bool take_over;
	bool detach;		     /* in a child; this process ends when that one serves */
	unsigned take_over_pause_ms; /* 0: APP_TAKE_OVER_PAUSE_MS */
	char **argv;

	/* Runs in a fiber once the configuration is loaded. The program stops when it returns. */
	int (*main_wait)(void *arg, struct error *err);
	void *arg;
};

/*
 * Makes the calling thread the control thread, starts everything, runs until app_stop() or the end
 * of `main_wait`, and stops everything. A stop during start-up is a success. Once in a process.
 * Where a device or a call hangs, the stop ends the process, and this does not return.
 */
int app_run(const struct app_options *options, struct error *err);

/* log_set_flag(), except that a topic which only SPDK has is ignored, with a notice. */
int app_set_log_topic(const char *topic, bool enabled);

/* The rest is for the control thread. */

/* Asks for a clean stop. A `main_wait` must notice, and return. */
void app_stop(void);
bool app_is_stopping(void);
bool app_is_ready(void); /* start-up is over */

/* Has app_run() return this error, unless it has one already. It stops nothing. */
void app_fail_at_exit(const struct error *err);

/* Starts the subsystems and loads the rest of the configuration. A failure stops the program. */
int app_start_init_wait(struct error *err);

/* Tries again the calls of the state file that have failed. */
int app_retry_state_wait(struct error *err);

/* Waits until start-up is over. Fails if the program stops first. */
int app_ready_wait(struct error *err);
