/*
 * A take-over: a running daemon, the predecessor, hands everything to a successor. For the control
 * thread only. doc/take_over.md has the conversation between the two.
 *
 * The successor makes the predecessor's configuration again, call by call. Whatever an object has
 * beyond its calls belongs to a *part*, which is embedded in it and has the same kind and name in
 * both daemons. At each step the predecessor holds its parts still, from the top of the stack down,
 * and saves them. The successor then adopts them, from the bottom up.
 *
 * One moment, the commit, decides which of the two goes on. Until then the successor may die, and
 * the predecessor may resume without its knowing. So before the commit a successor writes nothing
 * that the two share, reads from no connection, and sends nothing to a device. It may fail anywhere
 * and needs to undo nothing: it ends as if killed. After the commit the predecessor ends likewise.
 *
 * What a part saves is a released format: a later daemon must understand it. Add keys, and give the
 * absence of a new one a meaning. Raise TAKE_OVER_VERSION where an earlier daemon would go wrong by
 * overlooking one.
 */
#pragma once

#include <jansson.h>
#include <penstock/control.h>

#define TAKE_OVER_VERSION 1

enum take_over_step {
	/* Clients' calls wait. The successor may take seconds, to read stores for example. */
	TAKE_OVER_OBJECTS,
	/* New connections and front ends' messages wait too, for milliseconds. Requests flow. */
	TAKE_OVER_CONNECTIONS,
	/* Every queue and bdev is drained. Each microsecond here is one that all guests wait. */
	TAKE_OVER_REQUESTS,
	/* After the commit, so the successor adds these to its own. They may never come. */
	TAKE_OVER_COUNTERS,
	TAKE_OVER_STEP_COUNT
};

/* Higher ranks are held first, and adopted, started and resumed last. */
enum take_over_rank {
	TAKE_OVER_DEVICE, /* what is above it and below a job: see bdev_take_over_rank() */
	TAKE_OVER_JOB = 100,
	TAKE_OVER_FRONT_END,
	TAKE_OVER_QUEUES, /* lib/queue, which drains and starts all queues at once */
	TAKE_OVER_DAEMON,
};

/* Embedded in its object. All zeros to begin with. */
struct take_over_part {
	struct take_over_entry *entry;
};

/* Each may be NULL. An error ends the attempt; after -EAGAIN the successor makes another. */
struct take_over_actions {
	/*
	 * Runs beside the others of its rank, and keeps its own object alive. It gives up when
	 * take_over_time_left_us() is 0.
	 */
	int (*hold_wait)(struct take_over_part *part, struct error *err);
	/* Fills in `state`, an empty object, once every part is held. */
	int (*save)(struct take_over_part *part, json_t *state, struct error *err);
	/* `state` is NULL where it was left empty. It lasts until the take-over is over. */
	int (*adopt_wait)(struct take_over_part *part, json_t *state, struct error *err);
};

struct take_over_ops {
	const char *kind; /* as an error would call it: "volume store" */
	unsigned rank;
	unsigned (*rank_of)(const struct take_over_part *part); /* in place of that; may be NULL */

	union {
		struct {
			struct take_over_actions objects, connections, requests, counters;
		};
		struct take_over_actions steps[TAKE_OVER_STEP_COUNT];
	};

	/* The rest may be NULL. */

	/* In the predecessor, after a failure: undoes whichever holds have been called, if any. */
	void (*resume_wait)(struct take_over_part *part);
	/*
	 * In the successor, after the commit, one part after another. Guests are waiting, so this
	 * leaves anything slow to a fiber. It also runs for a part that the predecessor lacked.
	 */
	void (*serve_wait)(struct take_over_part *part);
	/* In the predecessor: fills in `answer` for take_over_ask_wait(). */
	int (*answer_wait)(struct take_over_part *part, json_t *question, json_t *answer,
			   struct error *err);
};

/*
 * For as long as the object exists, whether a take-over is under way or not. The name is copied,
 * and is "" where there is only one of the kind. A successor that lacks one of its predecessor's
 * parts refuses. Removing one that was not added does nothing.
 */
void take_over_add(struct take_over_part *part, const struct take_over_ops *ops, const char *name);
void take_over_remove(struct take_over_part *part);

/* Defines and adds the one part of its kind. The arguments are the members of its ops. */
#define TAKE_OVER_PART(id, ...)                                        \
	static CONSTRUCTOR void take_over_add_##id(void)               \
	{                                                              \
		static const struct take_over_ops ops = {__VA_ARGS__}; \
		static struct take_over_part part;                     \
		take_over_add(&part, &ops, "");                        \
	}

/* In both daemons. */

/*
 * Whether what belongs to that step must keep still: in a predecessor from that step until a
 * failure, and in a successor until it serves; for TAKE_OVER_OBJECTS, until it has the counters.
 */
bool take_over_holds(enum take_over_step step);

/* Returns when that is not so. For a fiber that is about to read a message, say, or to retry. */
void take_over_yield_wait(enum take_over_step step);

/* In the predecessor. */

uint64_t take_over_time_left_us(void); /* of the present step */
uint64_t take_over_pause_us(void);     /* all that TAKE_OVER_REQUESTS will have */

/*
 * Something that is saved at that step has changed. If it has been saved already, the attempt ends
 * and the successor makes another. Adding or removing a part, or any change to the configuration,
 * does this by itself.
 */
void take_over_changed(enum take_over_step step, const char *what);

/* Ends the attempt, as an action's error does. */
void take_over_refuse(const struct error *why);

/* For `save` and `answer_wait`. Each copies what it is given, and returns a new reference. */
json_t *take_over_give_fd(int fd);			      /* null for a negative one */
json_t *take_over_give_bytes(const void *bytes, size_t size); /* these are wiped afterwards */

/* In the successor. */

/* Whether this is a successor before its commit. From any thread. */
bool take_over_is_arriving(void);

/*
 * What that part saved at TAKE_OVER_OBJECTS, for the call that makes its object. It is an object,
 * perhaps empty; or NULL where the predecessor has no such part, or this is no arriving successor.
 */
json_t *take_over_inherited(const char *kind, const char *name);

/* 0 where the key is absent. */
static inline uint64_t take_over_number(const json_t *state, const char *key)
{
	return json_integer_value(json_object_get(state, key));
}

/* A new descriptor, or -1 for null or NULL. If it cannot be had, the take-over fails by itself. */
int take_over_fd(const json_t *value);

/* NULL, and a size of 0, for NULL. They last until the take-over is over. */
const void *take_over_bytes(const json_t *value, size_t *size);

/* Copies exactly that many. Any other size fails the take-over, and NULL leaves `to` alone. */
void take_over_copy_bytes(const json_t *value, void *to, size_t size);

/*
 * Asks the predecessor's part, at any step before TAKE_OVER_REQUESTS. Takes over `question`. The
 * answer, with its bytes, lasts until the caller next waits.
 */
int take_over_ask_wait(const char *kind, const char *name, json_t *question, json_t **answer,
		       struct error *err);

/*
 * Members of a structure by their keys, in a table that ends with one that has none. Those of 1, 2,
 * 4 or 8 bytes pass as numbers, so their size may change; the others pass as bytes.
 */
struct take_over_field {
	const char *key;
	size_t offset, size;
};

/* clang-format off */
#define TAKE_OVER_FIELD(key, type, member) {key, offsetof(type, member), sizeof(((type *)0)->member)}
/* clang-format on */

/* Returns `state`. */
json_t *take_over_save_fields(const struct take_over_field *fields, const void *object,
			      json_t *state);

/* A member whose key is absent stays as it is. */
void take_over_adopt_fields(const struct take_over_field *fields, void *object,
			    const json_t *state);
