/*
 * The running daemon's side of a take-over.
 *
 * One fiber leads the conversation, and may be held up by a part or by the successor. Another only
 * watches the clock, and ends the attempt: so no guest waits for longer than the limit, whatever
 * hangs. The commit is the reading of a token that both daemons have, which only one can do.
 */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PEER "the successor"

#define CALLS_PATIENCE_US UINT64_C(10000000) /* for what is under way when the successor asks */
#define HOLD_GRACE_US 100000		     /* in which a part that has run out of time says why */

static struct {
	bool is_open;
	enum { UNDECIDED, FAILED, COMMITTED } outcome;
	struct error failure;
	struct condition changed;

	struct take_over_limits limits;
	uint64_t began_ticks, deadline_ticks; /* of the step */
	bool parts_are_busy;		      /* and not the successor */
	struct roster roster;
	enum take_over_step step;
	unsigned saved_steps, round; /* each step of each attempt is a round */
	bool is_talking, has_resumed, successor_serves;

	pid_t pid;
	int pid_fd, token_fd;
} offer;

static bool is_undecided(void)
{
	return offer.is_open && offer.outcome == UNDECIDED;
}

/* Ends the attempt, unless the successor has been quicker. */
static void withdraw(const struct error *why)
{
	if (!is_undecided())
		return;
	offer.failure = *why;
	offer.outcome = offer.token_fd < 0 || token_take(offer.token_fd) ? FAILED : COMMITTED;
	condition_broadcast(&offer.changed);
}

void take_over_refuse(const struct error *why)
{
	withdraw(why);
}

void take_over_changed(enum take_over_step step, const char *what)
{
	struct error why;

	if (!is_undecided() || step >= offer.saved_steps)
		return;
	error_set(&why, -EAGAIN, "something changed meanwhile (%s)", what);
	withdraw(&why);
}

uint64_t take_over_time_left_us(void)
{
	uint64_t now_ticks = env_ticks();

	return is_undecided() && now_ticks < offer.deadline_ticks
		       ? env_ticks_to_ns(offer.deadline_ticks - now_ticks) / 1000
		       : 0;
}

uint64_t take_over_pause_us(void)
{
	return offer.limits.pause_us;
}

static void allow(uint64_t us)
{
	offer.deadline_ticks = env_ticks() + env_ticks_from_us(us);
	condition_broadcast(&offer.changed);
}

/* The parts. */

static void renew_roster(void)
{
	roster_release(&offer.roster);
	offer.roster = roster_take();
}

static void resume_wait(struct take_over_entry *entry)
{
	if (entry->part && entry->ops->resume_wait)
		entry->ops->resume_wait(entry->part);
}

static void hold_wait(void *arg)
{
	struct take_over_entry *entry = arg;
	struct error err;

	if (!entry->part || !is_undecided())
		return;
	entry->is_being_held = true;
	if (entry->ops->steps[offer.step].hold_wait(entry->part, &err)) {
		entry_error(entry, &err);
		withdraw(&err);
	}
	/* Unless it is still set, the others have been resumed and this one was passed over. */
	if (!entry->is_being_held)
		resume_wait(entry);
	entry->is_being_held = false;
}

/* Returns early once a rank's holds have let new parts appear. */
static void hold_roster_wait(void)
{
	struct crew crew = {0};

	for (size_t i = offer.roster.count; i-- && is_undecided();) {
		struct take_over_entry *entry = offer.roster.entries[i];

		if (entry->ops->steps[offer.step].hold_wait && entry->held_in_round != offer.round)
			crew_add_wait(&crew, hold_wait, entry);
		entry->held_in_round = offer.round;
		if (i && offer.roster.entries[i - 1]->rank == entry->rank)
			continue;
		crew_finish_wait(&crew);
		if (roster_lacks_parts(&offer.roster))
			break;
	}
	crew_finish_wait(&crew);
}

/* What the first step waits for, a call for example, may make parts. Later that ends the attempt.
 */
static void hold_all_wait(void)
{
	offer.round++;
	do {
		if (roster_lacks_parts(&offer.roster))
			renew_roster();
		hold_roster_wait();
	} while (is_undecided() && roster_lacks_parts(&offer.roster));
}

static void resume_all_wait(void)
{
	for (size_t i = 0; i < offer.roster.count; i++) {
		struct take_over_entry *entry = offer.roster.entries[i];

		if (entry->is_being_held)
			entry->is_being_held = false;
		else
			resume_wait(entry);
	}
	parts_hold_from(TAKE_OVER_STEP_COUNT);
}

static int file_state(json_t *parts, const struct take_over_entry *entry, json_t *state,
		      struct error *err)
{
	json_t *of_kind = json_object_get(parts, entry->ops->kind);

	if (!of_kind)
		json_object_set_new(parts, entry->ops->kind, of_kind = json_object());
	if (json_object_get(of_kind, entry->name))
		return error_set(err, -EAGAIN, "it is being replaced");
	if (json_object_set(of_kind, entry->name, state))
		return error_set(err, -EILSEQ, "its name is not UTF-8");
	return 0;
}

/* The first step names every part, and the others only those that have something to say. */
static int save_all(json_t *parts, struct error *err)
{
	for (size_t i = 0; i < offer.roster.count; i++) {
		const struct take_over_entry *entry = offer.roster.entries[i];
		const struct take_over_actions *actions = &entry->ops->steps[offer.step];
		bool is_first = offer.step == TAKE_OVER_OBJECTS;

		if (!entry->part || (!actions->save && !is_first))
			continue;

		json_auto_t *state = json_object();

		if ((actions->save && actions->save(entry->part, state, err)) || wire_check(err) ||
		    ((is_first || json_object_size(state)) && file_state(parts, entry, state, err)))
			return entry_error(entry, err);
	}
	return 0;
}

/* The conversation. */

static int send_wait(json_t *message, struct error *err)
{
	int rc = wire_send_wait(message, offer.limits.patience_us);

	return rc ? error_set(err, rc, "cannot reach " PEER ": %s", strerror(-rc)) : 0;
}

static int answer_wait(json_t *ask, struct error *err)
{
	const char *kind = "", *name = "";
	json_t *question = NULL;
	json_auto_t *answer = json_object();
	struct error why;
	char text[TEXT_ESCAPE_GROWTH * sizeof(why.message)];

	json_unpack(ask, "{ss ss so}", "kind", &kind, "name", &name, "question", &question);

	const struct take_over_entry *entry = entry_named(kind, name);

	/* The parts may have been resumed. */
	if (!is_undecided())
		return -ECANCELED;
	offer.parts_are_busy = true;

	int rc = entry && entry->ops->answer_wait
			 ? entry->ops->answer_wait(entry->part, question, answer, &why)
			 : error_set(&why, -ENOENT, "there is no %.64s of that name", kind);

	offer.parts_are_busy = false;
	if (!is_undecided() || wire_check(err))
		return -ECANCELED;
	if (!rc)
		return send_wait(json_pack("{ss sO}", "say", "answer", "answer", answer), err);
	text_escape(text, sizeof(text), why.message);
	return send_wait(json_pack("{ss si ss}", "say", "answer", "errno", -rc, "why", text), err);
}

/* Answers questions until the successor says that word. */
static int hear_wait(const char *word, struct error *err)
{
	for (bool heard = false; !heard;) {
		struct parcel *parcel;
		int rc = wire_receive_wait(PEER, WAIT_FOREVER, &parcel, err);

		if (rc)
			return rc;
		heard = parcel_says(parcel, word);
		if (offer.step == TAKE_OVER_OBJECTS)
			allow(offer.limits.patience_us);
		if (!heard)
			rc = parcel_says(parcel, "ask") && offer.step < TAKE_OVER_REQUESTS
				     ? answer_wait(parcel->json, err)
				     : error_set(err, -EPROTO, PEER " speaks out of turn");
		parcel_free(&parcel);
		if (rc)
			return rc;
	}
	return 0;
}

static int greet_wait(struct error *err)
{
	struct parcel *hello;

	if (wire_receive_wait(PEER, WAIT_FOREVER, &hello, err))
		return err->code;
	offer.pid = (pid_t)json_integer_value(json_object_get(hello->json, "pid"));
	offer.pid_fd = take_over_fd(json_object_get(hello->json, "process"));
	parcel_free(&hello);
	return wire_check(err);
}

static int add_token(json_t *message, struct error *err)
{
	/* One that was made after a withdrawal would let both serve. */
	if (!is_undecided())
		return error_set(err, -ECANCELED, "the attempt is over");
	offer.token_fd = eventfd(1, EFD_NONBLOCK | EFD_CLOEXEC);
	if (offer.token_fd < 0)
		return error_set(err, -errno, "cannot make an eventfd: %m");
	json_object_set_new(message, "began_ticks", json_integer((json_int_t)offer.began_ticks));
	json_object_set_new(message, "token", take_over_give_fd(offer.token_fd));
	return wire_check(err);
}

static int describe_wait(struct error *err)
{
	json_auto_t *message = json_pack("{ss s{}}", "say", step_names[offer.step], "parts");

	offer.saved_steps = offer.step + 1;
	if (save_all(json_object_get(message, "parts"), err) ||
	    (offer.step == TAKE_OVER_REQUESTS && add_token(message, err)))
		return err->code;
	return send_wait(json_incref(message), err);
}

static int step_wait(enum take_over_step step, uint64_t limit_us, struct error *err)
{
	if (!is_undecided())
		return -ECANCELED;
	offer.step = step;
	offer.began_ticks = env_ticks();
	allow(limit_us);
	parts_hold_from(step);
	offer.parts_are_busy = true;
	hold_all_wait();
	offer.parts_are_busy = false;
	if (!is_undecided())
		return -ECANCELED;
	if (step == TAKE_OVER_OBJECTS) {
		/* What was waited for may have changed the ranks too. */
		renew_roster();
		allow(offer.limits.patience_us);
	}
	return describe_wait(err)
		       ?: hear_wait(step == TAKE_OVER_REQUESTS ? "serving" : "next", err);
}

static void talk_wait(void *arg)
{
	struct take_over_limits limits = offer.limits;
	struct error err = {0};
	int rc = greet_wait(&err);

	(void)arg;
	rc = rc ?: step_wait(TAKE_OVER_OBJECTS, MIN(CALLS_PATIENCE_US, limits.patience_us), &err);
	rc = rc ?: step_wait(TAKE_OVER_CONNECTIONS, 2 * limits.pause_us, &err);
	rc = rc ?: step_wait(TAKE_OVER_REQUESTS, limits.pause_us, &err);
	/* Only the token can tell that the successor serves. */
	if (!rc)
		error_set(&err, -EPROTO, PEER " claims to serve, and does not");
	withdraw(&err);
	offer.successor_serves = !rc;
	offer.is_talking = false;
	condition_broadcast(&offer.changed);
}

/* The clock, and the end. */

static void run_out_of_time(void)
{
	const char *step = step_names[offer.step];
	struct error why;

	if (offer.parts_are_busy)
		error_set(&why, -EAGAIN, "the running daemon was still busy at the step '%s'",
			  step);
	else
		error_set(&why, -EAGAIN, PEER " took too long over the step '%s'", step);
	for (size_t i = 0; i < offer.roster.count; i++) {
		if (offer.roster.entries[i]->is_being_held) {
			entry_error(offer.roster.entries[i], &why);
			break;
		}
	}
	withdraw(&why);
}

static void watch_clock_wait(void)
{
	while (is_undecided()) {
		uint64_t grace_ticks = offer.parts_are_busy ? env_ticks_from_us(HOLD_GRACE_US) : 0;
		uint64_t end_ticks = offer.deadline_ticks + grace_ticks, now_ticks = env_ticks();

		if (now_ticks >= end_ticks)
			run_out_of_time();
		else
			condition_wait(&offer.changed,
				       env_ticks_to_ns(end_ticks - now_ticks) / 1000 + 1);
	}
}

static void signal_successor(int signal_number)
{
	if (offer.pid_fd >= 0)
		syscall(SYS_pidfd_send_signal, offer.pid_fd, signal_number, NULL, 0);
}

/* One that hangs would keep our sockets open and our files locked. */
static void dismiss_wait(int fd)
{
	wire_send_failure_wait(&offer.failure);

	int copy = dup(fd); /* the other fiber may be waiting on `fd` */

	if (!fd_wait(copy, 0, parting_us(offer.limits.pause_us))) {
		log_warning("killing the successor, process %d, which does not leave", offer.pid);
		signal_successor(SIGKILL);
	}
	close_fd(&copy);
	shutdown(fd, SHUT_RDWR);
	while (offer.is_talking)
		condition_wait(&offer.changed, WAIT_FOREVER);
}

static int part_wait(void (*committed)(pid_t successor), struct error *err)
{
	offer.limits.patience_us = parting_us(offer.limits.pause_us);
	if (offer.is_talking)
		condition_wait(&offer.changed, offer.limits.patience_us);
	if (!offer.is_talking && !offer.successor_serves)
		return error_set(err, -ESRCH, PEER " died just after it had taken over");
	committed(offer.pid);
	if (!offer.is_talking) {
		offer.step = TAKE_OVER_COUNTERS;
		describe_wait(err);
	}
	return 0;
}

int take_over_offer_wait(int fd, struct take_over_limits limits, void (*committed)(pid_t successor),
			 struct error *err)
{
	ASSERT_CONTROL_THREAD();
	if (offer.is_open)
		return error_set(err, -EBUSY, "another take-over is under way");
	offer.is_open = offer.is_talking = true;
	offer.outcome = UNDECIDED;
	offer.limits = limits;
	offer.step = TAKE_OVER_OBJECTS;
	offer.saved_steps = 0;
	offer.has_resumed = false;
	offer.pid_fd = offer.token_fd = -1;
	reactors_share_cores(true);
	wire_open(fd);
	allow(limits.patience_us);
	if (fiber_spawn(talk_wait, NULL)) {
		offer.is_talking = false;
		withdraw(&(struct error){-ENOMEM, "no memory is left for a take-over"});
	}
	watch_clock_wait();
	if (offer.outcome == COMMITTED)
		return part_wait(committed, err);

	reactors_share_cores(false);
	resume_all_wait();
	offer.has_resumed = true;
	condition_broadcast(&offer.changed);
	log_warning("a take-over has failed, and this daemon serves on: %s", offer.failure.message);
	dismiss_wait(fd);
	roster_release(&offer.roster);
	wire_close();
	close_fd(&offer.pid_fd);
	close_fd(&offer.token_fd);
	offer.is_open = false;
	*err = offer.failure;
	return err->code;
}

bool take_over_withdraw(void)
{
	withdraw(&(struct error){-ECANCELED, "it has been told to stop"});
	if (!offer.is_open || offer.outcome != COMMITTED)
		return true;
	signal_successor(SIGTERM);
	return false;
}

void take_over_resumed_wait(void)
{
	while (offer.is_open && !offer.has_resumed)
		condition_wait(&offer.changed, WAIT_FOREVER);
}
