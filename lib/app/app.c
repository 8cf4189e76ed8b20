/*
 * Start-up and shutdown, in order.
 *
 * The configuration file is checked before anything is started, and the RPC socket is claimed
 * before any of it is applied: a second daemon must give up before it touches the first one's
 * disks.
 */
#include "notify.h"
#include "stop.h"
#include "successor.h"

#include <penstock/app.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <penstock/job.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <penstock/take_over_runtime.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

static struct {
	const struct app_options *options;
	struct rpc_config *config;
	struct rpc_server *server;
	struct watch signals;
	bool wrote_pid, ready, stopping, in_main;
	bool is_taking_over, stops_afterwards;
	struct condition changed;
	struct error failure; /* the first reason to stop that was not a request to */
} app = {.signals.fd = -1};

void app_stop(void)
{
	ASSERT_CONTROL_THREAD();
	/* Nothing here is ours to take apart yet. */
	if (take_over_is_arriving())
		_exit(EXIT_FAILURE);
	/* Nor can what is only half started be stopped. */
	app.stops_afterwards = app.is_taking_over;
	if (app.is_taking_over || !take_over_withdraw())
		return;
	app.stopping = true;
	rpc_cancel_waits();
	jobs_stop();
	condition_broadcast(&app.changed);
}

bool app_is_stopping(void)
{
	return app.stopping;
}

bool app_is_ready(void)
{
	return app.ready;
}

void app_fail_at_exit(const struct error *err)
{
	ASSERT_CONTROL_THREAD();
	if (!app.failure.code)
		app.failure = *err;
}

static void fail(const struct error *err)
{
	if (!app.stopping || err->code != -ECANCELED)
		app_fail_at_exit(err);
	app_stop();
}

static int apply_config_wait(struct error *err)
{
	if (app.config && rpc_config_apply_wait(app.config, &app.stopping, err))
		return err->code;
	if (rpc_state_restore_wait(&app.stopping, err))
		return err->code;
	return app.stopping ? error_set(err, -ECANCELED, "the daemon stopped during start-up") : 0;
}

int app_retry_state_wait(struct error *err)
{
	return app_ready_wait(err) ?: rpc_state_retry_wait(&app.stopping, err);
}

static void become_ready(void)
{
	rpc_config_free(app.config);
	app.config = NULL;
	app.ready = true;
	condition_broadcast(&app.changed);
	log_notice("%s %s is ready, with %u reactor%s", app.options->name, PENSTOCK_VERSION,
		   reactor_count(), reactor_count() == 1 ? "" : "s");
}

int app_start_init_wait(struct error *err)
{
	if (rpc_subsystems_start_wait(err) || apply_config_wait(err)) {
		fail(err);
		return err->code;
	}
	become_ready();
	return 0;
}

int app_ready_wait(struct error *err)
{
	while (!app.ready && rpc_query_wait(&app.changed, WAIT_FOREVER) != -ECANCELED)
		;
	return app.ready ? 0 : error_set(err, -ECANCELED, "the daemon stopped during start-up");
}

static void signal_arrived(struct watch *watch, uint32_t events)
{
	struct signalfd_siginfo info;

	(void)events;
	if (read(watch->fd, &info, sizeof(info)) != sizeof(info))
		return;
	log_notice("stopping on %s", info.ssi_signo == SIGINT ? "SIGINT" : "SIGTERM");
	app_stop();
}

/* Before any other thread exists, so that each inherits the mask. */
static int catch_signals(struct error *err)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, SIGINT);
	sigaddset(&set, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &set, NULL);
	app.signals.ready = signal_arrived;
	app.signals.fd = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
	return app.signals.fd < 0 ? error_set(err, -errno, "cannot catch signals: %m") : 0;
}

static int write_pid(const char *path, struct error *err)
{
	FILE *file = fopen(path, "we");

	if (file) {
		app.wrote_pid = true;
		fprintf(file, "%d\n", getpid());
	}
	if (!file || fclose(file))
		return error_set(err, -errno, "cannot write the process id to %s: %m", path);
	return 0;
}

static int start_reactors(struct error *err)
{
	struct reactor_options options = app.options->reactors;
	cpu_set_t allowed;

	if (sched_getaffinity(0, sizeof(allowed), &allowed))
		return error_set(err, -errno, "cannot tell which cores are available: %m");
	for (unsigned core = 0; core < CPU_SETSIZE && !CPU_COUNT(&options.cores); core++)
		if (CPU_ISSET(core, &allowed))
			CPU_SET(core, &options.cores);
	if (reactors_start(&options, err))
		return err->code;
	control_avoid_reactors();
	return 0;
}

static int open_server(struct error *err)
{
	const char *path = app.options->rpc_socket;

	return path && rpc_server_open(path, &app.server, err)
		       ? error_prefix(err, "RPC socket (-r)")
		       : 0;
}

static void take_over_wait(struct error *err)
{
	const struct app_options *options = app.options;

	app.is_taking_over = true;
	take_over_set_out();
	if (start_reactors(err) || successor_begin_wait(err) ||
	    rpc_state_inherit(options->state_path, err) || open_server(err) ||
	    apply_config_wait(err) || rpc_subsystems_start_wait(err) || apply_config_wait(err) ||
	    successor_complete_wait(err))
		successor_give_up_wait(err);
	/* The guests are ours now, and that is no reason to leave them. */
	if (options->pid_path && write_pid(options->pid_path, err))
		log_error("%s", err->message);
	become_ready();
	rpc_server_serve(app.server);
	successor_announce();
	app.is_taking_over = false;
	if (app.stops_afterwards)
		app_stop();
}

static int start_wait(struct error *err)
{
	const struct app_options *options = app.options;
	int rc;

	if (options->stop_on_signals && (rc = watch_start(&app.signals, app.signals.fd, EPOLLIN)))
		return error_set(err, rc, "cannot catch signals: %s", strerror(-rc));
	if (options->take_over) {
		take_over_wait(err);
		return 0;
	}
	if (open_server(err) || (options->pid_path && write_pid(options->pid_path, err)) ||
	    start_reactors(err) || apply_config_wait(err))
		return err->code;

	if (options->wait_for_rpc)
		log_notice("waiting for framework_start_init on %s", options->rpc_socket);
	else if (app_start_init_wait(err))
		return err->code;
	if (app.server)
		rpc_server_serve(app.server);
	if (!options->main_wait)
		notify_service_manager("READY=1");
	return 0;
}

/* Apart from the fiber that stops the program, since any call of the start-up may hang. */
static void work_wait(void *arg)
{
	const struct app_options *options = app.options;
	struct activity working;
	struct error *err = arg;

	activity_begin(&working, NULL, NULL);

	int rc = start_wait(err);

	if (!rc && options->main_wait && !(rc = app_ready_wait(err))) {
		app.in_main = true;
		rc = options->main_wait(options->arg, err);
		app.in_main = false;
	}
	if (rc)
		fail(err);
	else if (options->main_wait)
		app_stop();
	activity_end(&working);
}

static void close_server_wait(void *closing)
{
	rpc_server_close_wait(app.server);
	activity_end(closing);
}

static void remove_pid(void)
{
	if (app.wrote_pid)
		unlink(app.options->pid_path);
}

/* Not by exit(), whose handlers would free what the threads that are left still use. */
static void leave(bool in_order)
{
	if (app.failure.code)
		log_error("%s", app.failure.message);
	if (!in_order)
		log_error(
			"the stop has taken too long (--stop-timeout), so the daemon exits without "
			"those; its successor repeats the guests' unfinished requests");
	remove_pid();
	_exit(in_order && !app.failure.code ? EXIT_SUCCESS : EXIT_FAILURE);
}

static int live_wait(void *err)
{
	unsigned timeout_s = app.options->stop_timeout_s ?: APP_STOP_TIMEOUT_S;
	struct activity closing;
	struct crew crew = {0};

	crew_add_wait(&crew, work_wait, err);
	while (!app.stopping || app.in_main)
		condition_wait(&app.changed, WAIT_FOREVER);
	take_over_resumed_wait();
	if (app.server) {
		activity_begin(&closing, NULL, NULL);
		crew_add_wait(&crew, close_server_wait, &closing);
	}
	stop_everything_wait(timeout_s * UINT64_C(1000000), leave);
	crew_finish_wait(&crew);
	reactors_stop();
	watch_stop(&app.signals);
	remove_pid();
	return 0;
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

static int run(struct error *err)
{
	const struct app_options *options = app.options;
	struct env_options env = {.name = options->name, .no_huge = options->no_huge};

	/* A write that would raise one of these fails instead. */
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	if ((options->stop_on_signals && catch_signals(err)) || env_init(&env, err))
		return err->code;

	int rc = control_run(live_wait, err);

	env_fini();
	if (rc)
		return error_set(err, rc, "cannot start the control thread: %s", strerror(-rc));
	*err = app.failure;
	return err->code;
}

static int read_files(struct error *err)
{
	const struct app_options *options = app.options;
	bool has_state = false;

	if (options->state_path && rpc_state_open(options->state_path, &has_state, err))
		return err->code;
	if (!options->config_path)
		return 0;
	if (!has_state)
		return rpc_config_read(options->config_path, options->skip_config_errors,
				       &app.config, err);
	log_notice("loading the state file %s, and not %s", options->state_path,
		   options->config_path);
	return 0;
}

int app_run(const struct app_options *options, struct error *err)
{
	app.options = options;

	raise_file_limit();

	int rc = (options->take_over ? successor_connect(options, err) : read_files(err))
			 ?: run(err);

	rpc_state_close();
	close_fd(&app.signals.fd);
	rpc_config_free(app.config);
	return rc;
}
