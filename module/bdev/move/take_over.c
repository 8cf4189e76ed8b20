/*
 * Moves in a take-over. One passes with its job, which rests while it copies or is ready, but never
 * from its first flush on. The successor's relay is in place before any request is, so all that
 * changes after the first step is where the source has failed a change.
 */
#include "move.h"

#include <inttypes.h>
#include <penstock/take_over.h>
#include <string.h>

#define LET_GO_RECHECK_US 10000

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("auto_complete", struct move, auto_complete),
	TAKE_OVER_FIELD("timeout_us", struct move, timeout_us),
	TAKE_OVER_FIELD("withheld_bytes", struct move, withheld_bytes),
	TAKE_OVER_FIELD("cleared_until", struct move, cleared_until),
	TAKE_OVER_FIELD("copied_bytes", struct move, copied_bytes),
	TAKE_OVER_FIELD("has_begun", struct move, has_begun),
	TAKE_OVER_FIELD("is_relaying", struct move, is_relaying),
	{0},
};

static void save_move(void *arg, json_t *state)
{
	const struct move *move = arg;

	take_over_save_fields(fields, move, state);
	json_object_set_new(state, "source", json_string(move->source->name));
	json_object_set_new(state, "destination", json_string(move->destination->name));
	json_object_set_new(state, "activates_source", json_boolean(move->from->active));
}

static struct bdev *bdev_at(const json_t *state, const char *key, struct error *err)
{
	return bdev_get(json_string_value(json_object_get(state, key)) ?: "", err);
}

static int adopt_move_wait(struct job *job, json_t *state, struct error *err)
{
	struct bdev *source = bdev_at(state, "source", err);
	struct bdev *destination = source ? bdev_at(state, "destination", err) : NULL;

	if (!destination)
		return -ENODEV;

	struct move *move = zalloc_aligned(sizeof(*move));

	move->source = source;
	move->destination = destination;
	take_over_adopt_fields(fields, move, state);
	return move_reopen_wait(move, job, json_is_true(json_object_get(state, "activates_source")),
				err);
}

JOB_KIND(move, .save = save_move, .adopt_wait = adopt_move_wait, .go_on_wait = move_lead_wait)

/* The part. */

/* The jobs rest, so one that has failed or switched is here only since a device is slow. */
static const struct move *find_ended(void)
{
	const struct move *move;

	list_for_each(move, &moves, link)
		if (move->has_switched || job_check(move->job, NULL))
			return move;
	return NULL;
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	(void)part;
	for (const struct move *move; (move = find_ended()); fiber_sleep_wait(LET_GO_RECHECK_US))
		if (!take_over_time_left_us())
			return error_set(
				err, -ETIMEDOUT,
				"job %" PRIu64
				" (move) has ended, but a bdev has not answered it; try again once it has",
				job_id(move->job));
	return 0;
}

/* Returns how many there are. `words` may be NULL. */
static size_t list_stale(const struct move *move, struct stale_word *words)
{
	size_t count = 0;

	for (uint64_t i = 0; i < move->stale_words; i++) {
		uint64_t bits =
			move->stale[i] | (i == move->in_hand.index ? move->in_hand.bits : 0);

		if (bits && words)
			words[count] = (struct stale_word){i, bits};
		count += bits != 0;
	}
	return count;
}

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct move *move;

	(void)part;
	list_for_each(move, &moves, link) {
		if (!mirror_is_settled(move->forward.mirror))
			return error_set(err, -EAGAIN, "job %" PRIu64 " (move) is failing",
					 job_id(move->job));
		if (!load_acquire(move->has_stale) && !move->in_hand.bits)
			continue;

		size_t size = list_stale(move, NULL) * sizeof(struct stale_word);
		AUTO_FREE struct stale_word *words = zalloc(size + 1);

		list_stale(move, words);
		json_object_set_new(state, move->source->name, take_over_give_bytes(words, size));
	}
	return 0;
}

static int adopt_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct move *move;

	(void)part;
	list_for_each(move, &moves, link) {
		size_t size;
		const char *bytes =
			take_over_bytes(json_object_get(state, move->source->name), &size);

		for (struct stale_word word; size >= sizeof(word);) {
			size -= sizeof(word);
			memcpy(&word, bytes + size, sizeof(word));
			if (word.index >= move->stale_words)
				return error_set(err, -EPROTO, "bdev %s is too small for its move",
						 move->destination->name);
			move->stale[word.index] = word.bits;
			store_release(move->has_stale, true);
		}
	}
	return 0;
}

TAKE_OVER_PART(moves, .kind = "moves", .rank = TAKE_OVER_JOB - 1, .objects.hold_wait = hold_wait,
	       .requests = {.save = save, .adopt_wait = adopt_wait})
