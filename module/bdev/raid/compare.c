/* Comparing a mirror's legs. */
#include "raid1.h"

#include <inttypes.h>
#include <string.h>

struct sample {
	struct bdev_desc *desc;
	char *buffer;
	uint64_t offset, length;
	int rc;
};

static void read_sample_wait(void *arg)
{
	struct sample *sample = arg;

	/* Some devices leave a read's buffer alone. */
	memset(sample->buffer, 0, sample->length);
	sample->rc = bdev_io_wait(sample->desc, BDEV_READ, 0, sample->buffer, sample->offset,
				  sample->length);
}

bool legs_look_alike_wait(struct raid1 *raid1, uint32_t slots, uint64_t offset, uint64_t length,
			  char *buffers)
{
	struct sample first = {leg_at(raid1, first_of(slots))->desc, buffers,
			       data_offset(raid1->disk.array) + offset, length, 0};
	struct sample other = first;
	struct crew crew = {0};
	bool are_alike = true;

	other.buffer += length;
	crew_add_wait(&crew, read_sample_wait, &first);
	for_each_leg(slot, slots & (slots - 1)) {
		other.desc = leg_at(raid1, slot)->desc;
		if (!are_alike || !other.desc) {
			are_alike = false;
			break;
		}
		read_sample_wait(&other);
		crew_finish_wait(&crew);
		are_alike = !first.rc && !other.rc && !memcmp(first.buffer, other.buffer, length);
	}
	crew_finish_wait(&crew);
	return are_alike;
}

static bool are_alike_between_writes_wait(struct raid1 *raid1, uint32_t slots, uint64_t offset,
					  uint64_t length, char *buffers)
{
	struct range_lock *lock =
		mirror_copier(raid1->mirror, first_of(slots), first_of(slots), NULL).lock;
	struct range_hold hold = {.offset = offset, .length = length, .tags = slots};

	range_lock_take_wait(lock, &hold);

	bool are_alike = (whole_legs(raid1) & slots) == slots &&
			 legs_look_alike_wait(raid1, slots, offset, length, buffers);

	range_lock_release(lock, &hold);
	return are_alike;
}

int legs_verify_wait(struct raid1 *raid1, uint64_t offset, uint64_t length, char *buffers,
		     struct error *err)
{
	uint32_t slots;

	do {
		slots = raid1->claimed;
		if (!raid1->is_unverified)
			return 0;
		if (slots & ~whole_legs(raid1))
			return error_set(
				err, -EIO,
				"bdev %s failed before the legs had been compared, and may have had newer data; to go on without it, call bdev_raid_remove_base_bdev",
				leg_at(raid1, first_of(slots & ~whole_legs(raid1)))->waiter.name);
		if (legs_look_alike_wait(raid1, slots, offset, length, buffers) ||
		    are_alike_between_writes_wait(raid1, slots, offset, length, buffers))
			return 0;
	} while (slots != raid1->claimed || slots & ~whole_legs(raid1));
	return error_set(
		err, -EUCLEAN,
		"its legs differ, or one cannot be read, in the %" PRIu64
		" bytes from byte %" PRIu64
		", and no record says which is stale; name the one that has the data with bdev_raid_trust_base_bdev",
		length, offset);
}
