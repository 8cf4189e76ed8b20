/* The new daemon's side of a take-over. */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PEER "the running daemon"

static struct {
	bool is_arriving;
	uint64_t patience_us;
	enum take_over_step step;
	struct parcel *steps[TAKE_OVER_STEP_COUNT], *answer;
	struct mutex turn; /* to speak, and hear the reply */
	struct error
		failure; /* of the conversation, which a question may have been first to meet */
} arrival;

bool take_over_is_arriving(void)
{
	return load_once(arrival.is_arriving);
}

static json_t *parts_at(enum take_over_step step)
{
	return arrival.steps[step] ? json_object_get(arrival.steps[step]->json, "parts") : NULL;
}

static json_t *state_at(enum take_over_step step, const char *kind, const char *name)
{
	return json_object_get(json_object_get(parts_at(step), kind), name);
}

json_t *take_over_inherited(const char *kind, const char *name)
{
	return arrival.is_arriving ? state_at(TAKE_OVER_OBJECTS, kind, name) : NULL;
}

/* Takes over `message`. One that cannot be sent has usually been overtaken by a failure. */
static int exchange_wait(json_t *message, const char *word, struct parcel **reply,
			 struct error *err)
{
	struct error *failure = &arrival.failure;

	if (failure->code) {
		json_decref(message);
	} else {
		wire_send_wait(message, arrival.patience_us);
		if (!wire_receive_wait(PEER, arrival.patience_us, reply, failure) &&
		    !parcel_says(*reply, word))
			error_set(failure, -EPROTO, PEER " speaks out of turn");
	}
	if (failure->code)
		*err = *failure;
	return failure->code;
}

int take_over_ask_wait(const char *kind, const char *name, json_t *question, json_t **answer,
		       struct error *err)
{
	json_auto_t *message = json_pack("{ss ss ss so}", "say", "ask", "kind", kind, "name", name,
					 "question", question);
	int rc;

	mutex_lock_wait(&arrival.turn);
	if (!arrival.is_arriving || arrival.step >= TAKE_OVER_REQUESTS) {
		rc = error_set(err, -EALREADY, "it is too late to ask " PEER);
	} else {
		parcel_free(&arrival.answer);
		rc = exchange_wait(json_incref(message), "answer", &arrival.answer, err);
	}
	mutex_unlock(&arrival.turn);
	if (rc || (*answer = json_object_get(arrival.answer->json, "answer")))
		return rc;

	int code = 0;
	const char *why = "";

	json_unpack(arrival.answer->json, "{si ss}", "errno", &code, "why", &why);
	return error_set(err, code > 0 ? -code : -EPROTO, "%s", why);
}

static int begin_step_wait(enum take_over_step step, json_t *message, struct error *err)
{
	mutex_lock_wait(&arrival.turn);
	arrival.step = step;

	int rc = exchange_wait(message, step_names[step], &arrival.steps[step], err);

	mutex_unlock(&arrival.turn);
	return rc;
}

void take_over_set_out(void)
{
	store_once(arrival.is_arriving, true);
	reactors_share_cores(true);
	parts_hold_from(TAKE_OVER_REQUESTS);
}

int take_over_arrive_wait(int fd, uint64_t patience_us, struct error *err)
{
	int process = (int)syscall(SYS_pidfd_open, getpid(), 0);

	arrival.patience_us = patience_us;
	wire_open(fd);

	json_t *hello = json_pack("{ss si so}", "say", "hello", "pid", getpid(), "process",
				  take_over_give_fd(process));

	close_fd(&process);
	if (begin_step_wait(TAKE_OVER_OBJECTS, hello, err))
		return err->code;
	listeners_inherit();
	return wire_check(err);
}

static int find_stranger(struct error *err)
{
	const char *kind, *name;
	json_t *of_kind, *state;

	json_object_foreach(parts_at(TAKE_OVER_OBJECTS), kind, of_kind)
		json_object_foreach(of_kind, name, state)
			if (!entry_named(kind, name))
				return error_set(err, -ENOENT,
						 PEER
						 " has %.64s %.200s, and this one cannot make it",
						 kind, name);
	return 0;
}

static int check_all_known(struct error *err)
{
	struct roster roster = roster_take();
	size_t described = 0, known = 0;
	const char *kind;
	json_t *of_kind;

	json_object_foreach(parts_at(TAKE_OVER_OBJECTS), kind, of_kind)
		described += json_object_size(of_kind);
	for (size_t i = 0; i < roster.count; i++)
		known += !!state_at(TAKE_OVER_OBJECTS, roster.entries[i]->ops->kind,
				    roster.entries[i]->name);
	roster_release(&roster);
	return known == described ? 0 : find_stranger(err);
}

static bool is_inherited(const struct take_over_entry *entry)
{
	return entry->part && state_at(TAKE_OVER_OBJECTS, entry->ops->kind, entry->name);
}

/* Takes the parts from `first_age` on, and moves that past them. */
static int adopt_round_wait(enum take_over_step step, unsigned *first_age, struct error *err)
{
	struct roster roster = roster_take();
	unsigned from_age = *first_age;
	int rc = 0;

	for (size_t i = 0; i < roster.count && !rc; i++) {
		const struct take_over_entry *entry = roster.entries[i];
		const struct take_over_actions *actions = &entry->ops->steps[step];

		*first_age = MAX(*first_age, entry->age + 1);
		if (entry->age < from_age || !actions->adopt_wait || !is_inherited(entry))
			continue;

		json_t *state = state_at(step, entry->ops->kind, entry->name);

		if (actions->adopt_wait(entry->part, json_object_size(state) ? state : NULL, err) ||
		    wire_check(err))
			rc = entry_error(entry, err);
	}
	roster_release(&roster);
	return rc;
}

/* Adopting one part may make others. */
static int adopt_all_wait(enum take_over_step step, struct error *err)
{
	unsigned first_age = 0, earlier_age;

	do {
		earlier_age = first_age;
		if (adopt_round_wait(step, &first_age, err))
			return err->code;
	} while (step < TAKE_OVER_REQUESTS && first_age != earlier_age);
	return 0;
}

static void serve_all_wait(void)
{
	struct roster roster = roster_take();

	for (size_t i = 0; i < roster.count; i++)
		if (roster.entries[i]->part && roster.entries[i]->ops->serve_wait)
			roster.entries[i]->ops->serve_wait(roster.entries[i]->part);
	roster_release(&roster);
	/* Clients wait for the counters too, so that they never see one go back. */
	parts_hold_from(TAKE_OVER_OBJECTS);
}

static int commit(struct error *err)
{
	int token = take_over_fd(json_object_get(arrival.steps[TAKE_OVER_REQUESTS]->json, "token"));
	bool is_ours = !wire_check(err) && token_take(token);

	close_fd(&token);
	if (is_ours)
		return 0;
	return wire_check(err) ?: error_set(err, -EAGAIN, PEER " has gone on without waiting");
}

static void report_pause(void)
{
	const json_t *message = arrival.steps[TAKE_OVER_REQUESTS]->json;
	uint64_t began_ticks = json_integer_value(json_object_get(message, "began_ticks"));

	log_notice("took over, after a pause of %.1f ms",
		   (double)env_ticks_to_ns(env_ticks() - began_ticks) / 1e6);
}

static json_t *say(const char *word)
{
	return json_pack("{ss}", "say", word);
}

static int prepare_wait(struct error *err)
{
	if (adopt_all_wait(TAKE_OVER_OBJECTS, err) ||
	    begin_step_wait(TAKE_OVER_CONNECTIONS, say("next"), err) ||
	    adopt_all_wait(TAKE_OVER_CONNECTIONS, err) || check_all_known(err) ||
	    begin_step_wait(TAKE_OVER_REQUESTS, say("next"), err) ||
	    adopt_all_wait(TAKE_OVER_REQUESTS, err))
		return err->code;
	return 0;
}

int take_over_complete_wait(uint64_t pause_us, struct error *err)
{
	struct error failure;

	if (prepare_wait(err) || commit(err))
		return err->code;
	store_once(arrival.is_arriving, false);
	reactors_share_cores(false);
	serve_all_wait();
	report_pause();

	arrival.patience_us = parting_us(pause_us);
	if (begin_step_wait(TAKE_OVER_COUNTERS, say("serving"), &failure) ||
	    adopt_all_wait(TAKE_OVER_COUNTERS, &failure))
		log_warning("some counters begin at zero: %s", failure.message);
	parts_hold_from(TAKE_OVER_STEP_COUNT);
	wire_close();
	memset(arrival.steps, 0, sizeof(arrival.steps));
	arrival.answer = NULL;
	return 0;
}

void take_over_give_up_wait(struct error *err)
{
	/* Whatever else has failed since is likely to follow from this. */
	if (arrival.failure.code)
		*err = arrival.failure;
	else
		wire_send_failure_wait(err);
}
