/*
 * The state file: a configuration that we write after every change, and load at the next start.
 *
 * It holds every entry of the configuration, the pending ones too. It is replaced by a rename,
 * under a lock on a file beside it, and only between the end of the start-up and the beginning of a
 * stop.
 */
#include "entry.h"

#include <fcntl.h>
#include <libgen.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/take_over.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* A killed predecessor holds the lock until the kernel has finished with it. */
#define LOCK_TRIES 500
#define LOCK_RETRY_US 10000

/* For a change that no call has made. One that a call makes is saved sooner, by that call. */
#define SAVE_DELAY_US 20000

#define PART_KIND "configuration"
#define SAVE_RECHECK_US 1000

static struct {
	char *path; /* NULL without a state file */
	int lock_fd;
	json_t *document; /* as read, until its calls are pending */
	bool is_loaded;	  /* it existed, and its calls are pending or have been made */
	bool restored;
	bool is_stale; /* the file lacks a change that entries_refresh_text() has reported */
	struct mutex mutex;
	unsigned holds;
	struct condition released;
	struct timer delay;
	struct message save;
	bool save_is_posted;
	struct rpc_text text; /* empty between saves, and kept so that its pages are */
} state = {.lock_fd = -1};

static int take_lock(struct error *err)
{
	AUTO_FREE char *path = string_printf("%s.lock", state.path);

	state.lock_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (state.lock_fd < 0)
		return error_set(err, -errno, "cannot create %s: %m%s", path,
				 errno == ENOENT ? "; create its folder first" : "");
	for (unsigned tries = 1; flock(state.lock_fd, LOCK_EX | LOCK_NB); tries++) {
		if (errno != EWOULDBLOCK)
			return error_set(err, -errno, "cannot lock %s: %m", path);
		if (tries == LOCK_TRIES)
			return error_set(
				err, -EBUSY,
				"another daemon uses it; stop that one, or choose another file");
		usleep(LOCK_RETRY_US);
	}
	return 0;
}

static int read_calls(struct error *err)
{
	if (rpc_config_parse(state.path, &state.document, err) ||
	    pending_check_all(state.document, err))
		return error_prefix(err, "repair it, or remove it to start afresh");
	return 0;
}

int rpc_state_open(const char *path, bool *exists, struct error *err)
{
	/* A rename would replace a symbolic link, and not the file that it names. */
	state.path = realpath(path, NULL) ?: string_copy(path);

	int rc = take_lock(err);

	*exists = !access(state.path, F_OK) || errno != ENOENT;
	if (!rc && *exists)
		rc = read_calls(err);
	if (rc)
		rpc_state_close();
	return rc ? error_prefix(err, "state file %s", path) : 0;
}

void rpc_state_close(void)
{
	close_fd(&state.lock_fd);
	free(state.path);
	state.path = NULL;
	rpc_text_free(&state.text);
	state.is_loaded = state.restored = false;
	json_decref(state.document);
	state.document = NULL;
}

static int sync_folder(void)
{
	AUTO_FREE char *copy = string_copy(state.path);
	int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int rc = fd < 0 || fsync(fd) ? -errno : 0;

	close_fd(&fd);
	return rc;
}

static int write_all(int fd, const char *text, size_t length)
{
	for (ssize_t written; length; text += written, length -= written)
		if ((written = write(fd, text, length)) < 0)
			return -1;
	return 0;
}

/* For its owner only, since a configuration can hold keys. */
static int replace_file(void *unused)
{
	AUTO_FREE char *draft = string_printf("%s.new", state.path);

	(void)unused;
	unlink(draft);

	int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int rc = fd < 0 || write_all(fd, state.text.bytes, state.text.length) || fsync(fd) ||
				 rename(draft, state.path)
			 ? -errno
			 : 0;

	close_fd(&fd);
	if (rc)
		unlink(draft);
	return rc ?: sync_folder();
}

static int write_file_wait(void)
{
	state.text.failed = false;
	entries_write_text(&state.text);

	int rc = state.text.failed ? -ENOMEM : blocking_call_wait(replace_file, NULL);

	rpc_text_drop(&state.text, state.text.length);
	return rc;
}

bool state_is_kept(void)
{
	return state.restored && rpc_phase() == RPC_RUNTIME;
}

void config_hold(void)
{
	state.holds++;
}

void config_release(void)
{
	if (!--state.holds)
		condition_broadcast(&state.released);
}

static void take_turn_wait(void)
{
	mutex_lock_wait(&state.mutex);
	while (state.holds || take_over_holds(TAKE_OVER_CONNECTIONS)) {
		mutex_unlock(&state.mutex);
		take_over_yield_wait(TAKE_OVER_CONNECTIONS);
		if (state.holds)
			condition_wait(&state.released, WAIT_FOREVER);
		mutex_lock_wait(&state.mutex);
	}
}

/* Changes that come during one save share the next. */
static int save_wait(struct error *err)
{
	int rc = 0;

	take_turn_wait();
	if (rpc_phase() != RPC_RUNTIME) {
		rc = error_set(err, -ESHUTDOWN, "the daemon is stopping");
	} else if ((state.is_stale |= entries_refresh_text())) {
		rc = write_file_wait();
		state.is_stale = rc;
		if (rc) {
			error_set(err, rc, "cannot write the state file %s: %s", state.path,
				  strerror(-rc));
			log_error("%s", err->message);
		}
	}
	mutex_unlock(&state.mutex);
	return rc;
}

bool config_is_loading(void)
{
	return state.is_loaded && !state.restored;
}

int config_save_wait(struct error *err)
{
	ASSERT_CONTROL_THREAD();
	if (take_over_is_arriving())
		return 0;
	return state.is_loaded || state.restored ? save_wait(err) : 0;
}

int config_rewrite_wait(struct error *err)
{
	mutex_lock_wait(&state.mutex);
	state.is_stale = true;
	mutex_unlock(&state.mutex);
	return config_save_wait(err);
}

static void save_posted_wait(struct message *message)
{
	struct activity saving;
	struct error err;

	(void)message;
	state.save_is_posted = false;
	activity_begin(&saving, "the saving of", state.path);
	save_wait(&err);
	activity_end(&saving);
}

static void post_save(struct timer *timer)
{
	(void)timer;
	state.save.deliver_wait = save_posted_wait;
	state.save_is_posted = true;
	control_post(&state.save);
}

void state_save_soon(void)
{
	if (!state_is_kept() || state.save_is_posted || list_is_linked(&state.delay.link))
		return;
	state.delay.expired = post_save;
	timer_start(&state.delay, env_ticks() + env_ticks_from_us(SAVE_DELAY_US));
}

void state_save_last_wait(void)
{
	struct error err;

	if (state_is_kept())
		save_wait(&err);
	timer_stop(&state.delay);
}

static int stopped(struct error *err)
{
	return error_set(err, -ECANCELED, "the daemon is stopping");
}

static void finish_restoring_wait(void *unused)
{
	struct error failure;

	(void)unused;
	pending_start_remote_wait();
	rpc_subsystems_settle_wait();
	/* Guests are waiting, and a full disk is no reason to keep them from theirs. */
	save_wait(&failure);
}

int rpc_state_restore_wait(const bool *cancel, struct error *err)
{
	if (!state.path && !take_over_is_arriving())
		return 0;
	if (state.document) {
		pending_add_all(state.document);
		state.is_loaded = true;
		json_decref(state.document);
		state.document = NULL;
	}
	if (take_over_is_arriving())
		return pending_follow_predecessor_wait(err);
	if (pending_run_local_wait(cancel))
		return stopped(err);
	if (rpc_phase() != RPC_RUNTIME)
		return 0;
	state.restored = state.is_stale = true;
	finish_restoring_wait(NULL);
	return 0;
}

int rpc_state_retry_wait(const bool *cancel, struct error *err)
{
	struct error failure;

	if (pending_retry_wait(cancel))
		return stopped(err);
	rpc_subsystems_retry_wait();
	if (state.restored)
		save_wait(&failure);
	return 0;
}

int state_record_wait(const char *method, json_t *params, int rc, struct error *err)
{
	struct error failure;

	if (rpc_phase() == RPC_RUNTIME && pending_note_call(method, params, !rc))
		rc = 0;
	rpc_subsystems_settle_wait();
	if (rc || !state.restored || !save_wait(&failure))
		return rc;
	return error_set(err, failure.code, "%s took effect, but a restart would undo it: %s",
			 method, failure.message);
}

/* A take-over. The successor writes the file from its commit on, and shares the lock until then. */

static int hold_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	while (state.mutex.held || state.holds) {
		if (!take_over_time_left_us())
			return error_set(err, -EAGAIN, "it is still being saved");
		fiber_sleep_wait(SAVE_RECHECK_US);
	}
	return 0;
}

static int hand_over(struct take_over_part *part, json_t *saved, struct error *err)
{
	json_t *subsystems = entries_hand_over(err);

	(void)part;
	if (!subsystems)
		return err->code;
	json_object_set_new(saved, "subsystems", subsystems);
	if (state.path) {
		AUTO_FREE char *path = realpath(state.path, NULL) ?: path_absolute(state.path);

		json_object_set_new(saved, "path", take_over_give_bytes(path, strlen(path)));
		json_object_set_new(saved, "lock", take_over_give_fd(state.lock_fd));
	}
	return 0;
}

static int open_own_file(const char *path, struct error *err)
{
	bool exists;

	if (rpc_state_open(path, &exists, err))
		return err->code;
	return exists ? error_set(
				err, -EEXIST,
				"state file %s is not the running daemon's, and would be replaced; "
				"remove it first",
				path)
		      : 0;
}

static int share_file(const char *path, const json_t *saved, struct error *err)
{
	size_t size;
	const char *theirs = take_over_bytes(json_object_get(saved, "path"), &size);

	if (!theirs)
		return path ? open_own_file(path, err) : 0;
	if (path)
		state.path = realpath(path, NULL) ?: path_absolute(path);
	if (!path || strlen(state.path) != size || memcmp(state.path, theirs, size) != 0)
		return error_set(
			err, -EINVAL,
			"the running daemon keeps the state file %.*s; give the same --state-file",
			(int)size, theirs);
	state.lock_fd = take_over_fd(json_object_get(saved, "lock"));
	return 0;
}

int rpc_state_inherit(const char *path, struct error *err)
{
	json_t *saved = take_over_inherited(PART_KIND, "");

	if (share_file(path, saved, err))
		return err->code;
	if (pending_check_all(saved, err))
		return error_prefix(err, "the running daemon's configuration");
	state.document = json_incref(saved);
	return 0;
}

static void finish_inheriting_wait(void *unused)
{
	take_over_yield_wait(TAKE_OVER_OBJECTS);
	finish_restoring_wait(unused);
}

static void keep_wait(struct take_over_part *part)
{
	(void)part;
	pending_forget_predecessor();
	state.is_loaded = state.restored = state.is_stale = state.path;
	if (state.path && fiber_spawn(finish_inheriting_wait, NULL))
		state_save_soon();
}

TAKE_OVER_PART(configuration, .kind = PART_KIND, .rank = TAKE_OVER_DEVICE,
	       .objects = {.hold_wait = hold_wait, .save = hand_over},
	       .connections.hold_wait = hold_wait, .serve_wait = keep_wait)
