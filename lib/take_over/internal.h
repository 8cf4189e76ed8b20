/* What the files of lib/take_over share. */
#pragma once

#include <penstock/take_over_runtime.h>

/* For the other side's last word, or its end. Whoever allows a long pause has a slow machine. */
static inline uint64_t parting_us(uint64_t pause_us)
{
	return MAX(pause_us, UINT64_C(3000000));
}

/* parts.c */

/* A part's place in the list, which a fiber can keep across a wait when the part goes. */
struct take_over_entry {
	struct take_over_part *part; /* NULL once it has been removed */
	const struct take_over_ops *ops;
	char *name;
	unsigned rank, age;
	bool is_being_held;
	unsigned held_in_round; /* of holds, the last that has come to it */
	struct ref ref;
	struct list link;
};

/* Every part at one moment, each held, the lowest rank first. */
struct roster {
	struct take_over_entry **entries;
	size_t count;
	unsigned next_age; /* of a part that it lacks */
};

struct roster roster_take(void);
bool roster_lacks_parts(const struct roster *roster);
void roster_release(struct roster *roster);

/* NULL where there is none. */
struct take_over_entry *entry_named(const char *kind, const char *name);

/* Puts the part's kind and name before the message, and returns the error's code. */
int entry_error(const struct take_over_entry *entry, struct error *err);

/* From that step on; TAKE_OVER_STEP_COUNT holds nothing. */
void parts_hold_from(enum take_over_step step);

extern const char *const step_names[TAKE_OVER_STEP_COUNT];

/* wire.c */

/* Memory for what may have a key in it: no core dump has it, and it leaves no copy as it grows. */
struct room {
	char *bytes;
	size_t used, size;
};

/* A message that has been received. Its descriptors stay until wire_close(). */
struct parcel {
	json_t *json;
	struct room room;
	uint64_t first_byte; /* counted over the whole conversation */
	struct list link;
};

void wire_open(int fd);
void wire_close(void);

/* Takes over `message`, and sends it with whatever has been given since the last. */
int wire_send_wait(json_t *message, uint64_t timeout_us);

/* Says why this side gives up, unless another message is half sent. It may not arrive. */
void wire_send_failure_wait(const struct error *err);

/* The other side's failure comes back as its error. `peer` names it in messages. */
int wire_receive_wait(const char *peer, uint64_t timeout_us, struct parcel **parcel,
		      struct error *err);
void parcel_free(struct parcel **parcel);

static inline bool parcel_says(const struct parcel *parcel, const char *word)
{
	return !__builtin_strcmp(json_string_value(json_object_get(parcel->json, "say")) ?: "",
				 word);
}

/* The first failure of a function that gives or takes a descriptor or bytes, or 0. */
int wire_check(struct error *err);

/* The one who reads the token, an eventfd that holds 1, goes on. */
bool token_take(int fd);

/* listeners.c: before any object is made. */
void listeners_inherit(void);
