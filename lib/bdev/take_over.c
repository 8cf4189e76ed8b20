/* What every bdev passes to a successor, whatever its module, and the reads that it makes for one.
 */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

#define KIND "bdev"
#define MAX_READ_BYTES (4 * MiB) /* for one question */

static struct bdev *bdev_at(struct take_over_part *part)
{
	return container_of(part, struct bdev, take_over);
}

static int save_object(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct bdev *bdev = bdev_at(part);

	if (!bdev->ops->hands_over)
		return error_set(err, -ENOTSUP, "this kind (%s) cannot pass to another daemon",
				 bdev->product_name);
	json_object_update_new(state,
			       json_pack("{sI si sb}", "size", (json_int_t)bdev->size, "block_size",
					 bdev->block_size, "came_for_guest", bdev->came_for_guest));
	return 0;
}

static int adopt_object_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct bdev *bdev = bdev_at(part);
	uint64_t size = json_integer_value(json_object_get(state, "size"));

	bdev->came_for_guest |= json_is_true(json_object_get(state, "came_for_guest"));
	if (size == bdev->size &&
	    json_integer_value(json_object_get(state, "block_size")) == bdev->block_size)
		return 0;
	return error_set(err, -EINVAL,
			 "it has another size or block size than the running daemon's, of %" PRIu64
			 " bytes",
			 size);
}

/* Both daemons read the same clock. */
static const struct take_over_field loss_fields[] = {
	TAKE_OVER_FIELD("cache_lost_ticks", struct bdev, cache_lost_ticks),
	TAKE_OVER_FIELD("flushes_fail_until_ticks", struct bdev, flushes_fail_until_ticks),
	TAKE_OVER_FIELD("flush_failed_ticks", struct bdev, flush_failed_ticks),
	TAKE_OVER_FIELD("loss_mark", struct bdev, loss_mark),
	{0},
};

static int save_loss(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct bdev *bdev = bdev_at(part);

	(void)err;
	if (bdev->cache_lost_ticks || bdev->flushes_fail_until_ticks || bdev->flush_failed_ticks ||
	    !uuid_is_null(bdev->loss_mark))
		take_over_save_fields(loss_fields, bdev, state);
	return 0;
}

static int adopt_loss_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)err;
	if (state)
		take_over_adopt_fields(loss_fields, bdev_at(part), state);
	return 0;
}

/* Counters. */

const char *const bdev_op_keys[BDEV_OP_COUNT] = {"read", "write", "flush", "unmap", "write_zeroes"};

static const struct take_over_field op_fields[] = {
	TAKE_OVER_FIELD("count", struct bdev_op_stats, count),
	TAKE_OVER_FIELD("bytes", struct bdev_op_stats, bytes),
	TAKE_OVER_FIELD("ticks", struct bdev_op_stats, ticks),
	TAKE_OVER_FIELD("min_ticks", struct bdev_op_stats, min_ticks),
	TAKE_OVER_FIELD("max_ticks", struct bdev_op_stats, max_ticks),
	{0},
};

static const struct take_over_field stats_fields[] = {
	TAKE_OVER_FIELD("errors", struct bdev_stats, errors),
	TAKE_OVER_FIELD("fua_count", struct bdev_stats, fua_count),
	TAKE_OVER_FIELD("limit_stall_ticks", struct bdev_stats, stall_ticks[BDEV_STALL_LIMIT]),
	TAKE_OVER_FIELD("space_stall_ticks", struct bdev_stats, stall_ticks[BDEV_STALL_SPACE]),
	{0},
};

/* The channels are frozen and empty, so their reactors count no more. */
static int save_counters(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct bdev *bdev = bdev_at(part);
	struct bdev_stats sum = bdev->past_stats;

	(void)err;
	for (unsigned i = 0; bdev->channels && i < reactor_count(); i++)
		stats_add(&sum, &bdev->channels[i]->stats);
	take_over_save_fields(stats_fields, &sum, state);
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		if (sum.op[op].count)
			json_object_set_new(
				state, bdev_op_keys[op],
				take_over_save_fields(op_fields, &sum.op[op], json_object()));
	return 0;
}

static int adopt_counters_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct bdev_stats more;

	(void)err;
	stats_init(&more);
	take_over_adopt_fields(stats_fields, &more, state);
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		take_over_adopt_fields(op_fields, &more.op[op],
				       json_object_get(state, bdev_op_keys[op]));
	stats_add(&bdev_at(part)->past_stats, &more);
	return 0;
}

/* Reads. */

static int answer_wait(struct take_over_part *part, json_t *question, json_t *answer,
		       struct error *err)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_READ, .user = "a successor"};
	json_int_t offset, length;
	struct bdev_desc *desc;

	if (json_unpack(question, "{sI sI}", "offset", &offset, "length", &length) || length < 1 ||
	    length > (json_int_t)MAX_READ_BYTES)
		return error_set(err, -EINVAL, "the question is no read");

	void *data = lazy_map(length);

	if (!data)
		return error_set(err, -ENOMEM, "no memory is left for a read");

	int rc = bdev_open_wait(bdev_at(part), &options, &desc, err);

	if (!rc) {
		rc = bdev_io_wait(desc, BDEV_READ, BDEV_IO_SEQUEL, data, offset, length);
		bdev_close_wait(desc);
		if (rc)
			error_set(err, rc, "cannot read: %s", strerror(-rc));
		else
			json_object_set_new(answer, "data", take_over_give_bytes(data, length));
	}
	lazy_unmap(data, length);
	return rc;
}

int io_by_predecessor_wait(const struct bdev *bdev, const struct bdev_io *io)
{
	AUTO_FREE char *name = string_copy(bdev->name);
	struct error err;

	if (io->op != BDEV_READ)
		return io->op == BDEV_FLUSH ? 0 : -EROFS;
	for (uint64_t done = 0; done < io->length; done += MAX_READ_BYTES) {
		uint64_t offset = io->offset + done,
			 length = MIN(io->length - done, MAX_READ_BYTES);
		json_t *answer;

		if (take_over_ask_wait(KIND, name,
				       json_pack("{sI sI}", "offset", (json_int_t)offset, "length",
						 (json_int_t)length),
				       &answer, &err))
			return err.code;

		size_t size;
		const void *data = take_over_bytes(json_object_get(answer, "data"), &size);

		if (size != length)
			return -EIO;
		memcpy((char *)io->iov->iov_base + done, data, size);
	}
	return 0;
}

const struct take_over_ops bdev_take_over_ops = {
	.kind = KIND,
	.rank = TAKE_OVER_JOB - 1, /* after the modules, which may still change its size */
	.objects = {.save = save_object, .adopt_wait = adopt_object_wait},
	.requests = {.save = save_loss, .adopt_wait = adopt_loss_wait},
	.counters = {.save = save_counters, .adopt_wait = adopt_counters_wait},
	.answer_wait = answer_wait,
};
