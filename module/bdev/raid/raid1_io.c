/*
 * A mirror's requests. Whatever is rare, such as a bit that must be written first, hands its piece
 * to a fiber, which sends it back when the way is clear.
 */
#include "raid1.h"

#include <inttypes.h>
#include <penstock/guest_memory.h>
#include <string.h>

#define MAX_READ_ERRORS 100 /* that a leg may have, and be repaired */
#define UNVERIFIED_READ_BYTES (128 * KiB)

static struct raid1 *raid1_for(const struct bdev_piece *piece)
{
	return raid1_of(piece->channel->bdev);
}

static void hand_over(struct message *message, void (*run_wait)(struct message *message))
{
	message->deliver_wait = run_wait;
	control_post(message);
}

static void succeed(struct bdev_piece *piece)
{
	bdev_piece_end(piece, 0);
}

static void fail(struct bdev_piece *piece)
{
	bdev_piece_end(piece, -EIO);
}

/* Changes. Their scratch space holds the message. */

_Static_assert(sizeof(struct message) <= sizeof(((struct bdev_piece *)0)->scratch), "must fit");

static struct bdev_piece *change_of(struct message *message)
{
	return container_of(message, struct bdev_piece, scratch);
}

static void acknowledge_wait(struct message *message)
{
	struct bdev_piece *piece = change_of(message);

	mirror_resume(piece, record_update_wait(raid1_for(piece)) ? fail : succeed);
}

static void changed(struct bdev_piece *piece, int status)
{
	struct raid1 *raid1 = raid1_for(piece);
	struct mirror_legs legs = mirror_legs(raid1->mirror);

	/* What a failed write has left on the source may never reach a leg that is being filled. */
	if (unlikely(status))
		for_each_leg(slot, legs.written & ~legs.whole)
			mirror_fail_leg(raid1->mirror, slot, -ESTALE);
	if (unlikely(!status && load_acquire(raid1->claimed) & ~legs.whole))
		hand_over((struct message *)piece->scratch, acknowledge_wait);
	else
		bdev_piece_end(piece, status);
}

static void send_change(struct bdev_piece *piece)
{
	mirror_send(raid1_for(piece)->mirror, piece, changed);
}

static void declare_wait(struct message *message)
{
	struct bdev_piece *piece = change_of(message);
	int rc = intent_declare_wait(raid1_for(piece), piece->offset, piece->length);

	mirror_resume(piece, rc ? fail : send_change);
}

/* Only the first write after each sweep stores to the line, which all reactors read. */
static bool is_declared(struct raid1 *raid1, uint64_t offset)
{
	uint8_t *region = &raid1->regions[region_at(offset, raid1->region_shift)];
	uint8_t state = load_acquire(*region);

	if (unlikely(state == REGION_IDLE))
		__atomic_compare_exchange_n(region, &state, REGION_RECENT, false, __ATOMIC_ACQUIRE,
					    __ATOMIC_ACQUIRE);
	return state != REGION_CLEAN;
}

/* Reads. Each has one child at a time, which holds the message while it is back. */

struct __attribute__((may_alias)) reading {
	uint32_t tried, failed; /* BIT(slot) */
	uint32_t slot;
};

static struct reading *reading_of(struct bdev_piece *piece)
{
	return (struct reading *)piece->scratch;
}

static struct message *message_of(struct bdev_piece *piece)
{
	return &piece->children[0].io.hop.message;
}

static struct bdev_piece *read_of(struct message *message)
{
	return container_of(message, struct bdev_piece, children[0].io.hop.message);
}

static uint16_t *reads_under_way(const struct bdev_piece *piece)
{
	return container_of(piece->channel, struct raid1_channel, base)->reads;
}

/* Writing a bad sector makes a drive replace it. */
static void repair_wait(struct message *message)
{
	struct bdev_piece *piece = read_of(message);
	const struct reading *reading = reading_of(piece);
	struct raid1 *raid1 = raid1_for(piece);
	struct error err;

	for_each_leg(slot, reading->failed) {
		const struct leg *leg = leg_at(raid1, slot);

		if (!(whole_legs(raid1) & BIT(slot)))
			continue;
		log_limited(&raid1->log_limit, LOG_LEVEL_WARNING,
			    "array %s: bdev %s cannot be read at byte %" PRIu64
			    ", so that is written again from another leg",
			    leg->array->name, leg->waiter.name, piece->offset);
		if (load_once(leg->read_errors) > MAX_READ_ERRORS)
			raid1_drop(raid1, slot, -EIO);
		else if (!intent_declare_wait(raid1, piece->offset, piece->length))
			mend_range_wait(raid1, reading->slot, slot, piece->offset, piece->length,
					NULL, &err);
	}
	mirror_resume(piece, succeed);
}

static void send_read(struct bdev_piece *piece);

static COLD void read_again(struct bdev_piece *piece, int status)
{
	struct reading *reading = reading_of(piece);
	struct raid1 *raid1 = raid1_for(piece);

	/* A buffer that has been taken away is no leg's fault. */
	if (peer_buffers_are_lost(piece->iov, piece->iov_count)) {
		fail(piece);
		return;
	}
	reading->tried |= BIT(reading->slot);
	if (status) {
		reading->failed |= BIT(reading->slot);
		__atomic_add_fetch(&leg_at(raid1, reading->slot)->read_errors, 1, __ATOMIC_RELAXED);
	}
	send_read(piece);
}

/* A leg that has left meanwhile may have lost its cache. */
static void was_read(struct bdev_piece *piece)
{
	const struct reading *reading = reading_of(piece);
	int status = piece->children[0].io.status;

	reads_under_way(piece)[reading->slot]--;
	if (unlikely(status || !(whole_legs(raid1_for(piece)) & BIT(reading->slot))))
		read_again(piece, status);
	else if (unlikely(reading->failed))
		hand_over(message_of(piece), repair_wait);
	else
		succeed(piece);
}

static bool is_in_doubt(const struct bdev_piece *piece)
{
	return piece->offset + piece->length > load_acquire(raid1_for(piece)->alike_until);
}

static void send_read(struct bdev_piece *piece)
{
	struct raid1 *raid1 = raid1_for(piece);
	struct reading *reading = reading_of(piece);
	uint32_t slots = whole_legs(raid1) & ~reading->tried;
	uint16_t *reads = reads_under_way(piece);

	if (unlikely(!slots)) {
		fail(piece);
		return;
	}

	unsigned best = first_of(slots);

	if (reads[best] && !is_in_doubt(piece))
		for_each_leg(slot, slots)
			if (reads[slot] < reads[best])
				best = slot;
	reading->slot = best;
	reads[best]++;
	bdev_child_prepare(piece, 0, leg_at(raid1, best)->desc)->offset +=
		data_offset(raid1->disk.array);
	bdev_children_submit(piece, was_read);
}

/* Legs that are alike in a range stay so. */
static void verify_wait(struct message *message)
{
	struct bdev_piece *piece = read_of(message);
	struct raid1 *raid1 = raid1_for(piece);
	AUTO_FREE char *buffers = zalloc_aligned(2 * piece->length);
	struct error err;
	int rc = legs_verify_wait(raid1, piece->offset, piece->length, buffers, &err);

	if (rc)
		log_limited(&raid1->log_limit, LOG_LEVEL_ERROR, "array %s fails a read: %s",
			    raid1->disk.array->name, err.message);
	mirror_resume(piece, rc ? fail : send_read);
}

void raid1_start_piece(struct bdev_piece *piece)
{
	struct raid1 *raid1 = raid1_for(piece);

	if (piece->parent->op != BDEV_READ) {
		if (!raid1->has_bitmap || !piece->length || is_declared(raid1, piece->offset))
			send_change(piece);
		else
			hand_over((struct message *)piece->scratch, declare_wait);
	} else if (unlikely(load_acquire(raid1->is_unverified)) && is_in_doubt(piece)) {
		hand_over(message_of(piece), verify_wait);
	} else {
		send_read(piece);
	}
}

void raid1_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct raid1 *raid1 = raid1_of(channel->bdev);

	if (io->op != BDEV_READ)
		mirror_submit(raid1->mirror, channel, io);
	else
		bdev_make_pieces(channel, io,
				 load_once(raid1->is_unverified) ? UNVERIFIED_READ_BYTES : 0,
				 BDEV_PIECE_IN_PLACE);
}
