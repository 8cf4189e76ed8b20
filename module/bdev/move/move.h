/*
 * Moving a disk under its users.
 *
 * Whichever side the state file names has every write that has been acknowledged. Until the switch
 * that is the source: a relay taps it and sends each change to the destination too, while the rest
 * is copied. The switch flushes the destination and points the users at it. Saving that takes a
 * while, so until it is done a second relay sends each change back to the source.
 */
#pragma once

#include <penstock/bdev_tap.h>
#include <penstock/mirror.h>

#define STALE_GRAIN COPIER_GRAIN

enum { LEG_TAPPED, LEG_OTHER, LEG_COUNT };

/* A mirror in a tap: the bdev that has the users is its one whole leg. */
struct relay {
	struct bdev_tap tap;
	struct mirror *mirror;
	struct move *move;
};

/* Changes that have reached the destination alone, and wait for the state file. One reactor's. */
struct unsaved_changes {
	_Alignas(CACHE_LINE) struct bdev_piece *first;
	bool is_decided;
	int verdict;
};

/* As a take-over passes it. */
struct stale_word {
	uint64_t index, bits;
};

typedef int move_step(struct move *move, struct error *err);

struct move {
	struct job *job;
	struct bdev_desc *from, *to;
	struct bdev *source, *destination; /* held, and marked, until each is let go of */
	bool auto_complete;
	uint64_t timeout_us;
	/* At the start of the source; the destination gets them only at the switch. */
	uint64_t withheld_bytes;

	/* Shared with the reactors. */
	struct relay forward, back;
	uint64_t *stale; /* a bit for each grain where the source has failed a change */
	uint64_t stale_words;
	bool has_stale;
	int flush_status;		 /* of one that the source has failed */
	struct unsaved_changes *unsaved; /* by reactor */

	/* The control thread's. */
	struct list link;
	uint64_t cleared_until, copied_bytes;
	struct stale_word in_hand; /* taken out of `stale`, and being copied */
	bool has_begun, is_relaying, has_switched, has_let_go, is_stalled;
	struct {
		move_step *run_wait; /* NULL when it has returned */
		int rc;
		struct error err;
	} step;
	struct {
		struct message message;
		bool has_ended;
		int rc;
		struct error err;
	} save; /* of the switch */
	struct ref ref;
	struct condition changed;
};

/* move.c */

struct move_options {
	struct bdev *source, *destination;
	const char *src_name, *dst_name; /* as the operator gave them */
	uint64_t mbytes_per_sec, timeout_us;
	bool auto_complete;
};

/* Until each has let go of its bdevs, which can be after its job has ended. */
extern struct list moves;

/* Returns once the move has both bdevs. It goes on in a fiber of its own. */
int move_begin_wait(const struct move_options *options, uint64_t *job_id, struct error *err);

/* For a successor. The first takes both bdevs, and writes nothing; the second leads the move. */
int move_reopen_wait(struct move *move, struct job *job, bool activates_source, struct error *err);
void move_lead_wait(void *move);

/*
 * Runs something that the destination can hold up for ever, in another fiber. Returns early if the
 * job is to stop, and makes it stop after `timeout_us`.
 */
int move_step_wait(struct move *move, move_step *run_wait, uint64_t timeout_us, struct error *err);

/* copy.c: steps. */

move_step move_clear_wait;	 /* what the destination has, and the copy will not overwrite */
move_step move_catch_up_wait;	 /* whatever the destination lacks, but what is withheld */
move_step move_flush_wait;	 /* the destination */
move_step move_finish_copy_wait; /* all that is left, with the source paused; and flushes it */

bool move_has_caught_up(const struct move *move);
void move_mark_stale(struct move *move, uint64_t offset, uint64_t length); /* on a reactor */

/* switch.c */

int move_switch_wait(struct move *move, struct error *err);

/* relay.c */

int relays_open_wait(struct move *move, struct error *err);
void relays_start_wait(struct move *move);		 /* the forward one */
void relays_decide_wait(struct move *move, int verdict); /* of unsaved changes, now and later */
void relays_stop_wait(struct move *move);		 /* waits for no request */
void relays_drain_wait(struct move *move);
void relays_close_wait(struct move *move);
