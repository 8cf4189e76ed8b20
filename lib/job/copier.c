/*
 * The copier's pipeline. A fiber hands chunks to the reactors in turn; each chunk is read, searched
 * for zeros and written there, so the control thread touches no data and hears of it only once.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/bdev_module.h>
#include <penstock/env.h>
#include <string.h>

#define CHUNK_COUNT 8
#define ZEROING_BYTES (32 * MiB) /* at once, where the device does it without data */
#define PAUSE_RECHECK_US 1000
#define PACED_CHUNKS_PER_SECOND 50

/* The reactor's while it is busy, and otherwise the control thread's. */
struct chunk {
	_Alignas(CACHE_LINE) struct copier *copier;
	struct reactor *reactor;
	char *buffer;
	uint64_t from_offset, to_offset, length;
	bool has_data; /* or else it is all zeros */

	uint64_t written; /* where the request that is under way begins */
	int status;
	struct message message;
	struct deferred next_write;
	struct range_hold hold;
	struct timer overdue, retry;
	struct gate gate;
	struct bdev_io io;
	struct iovec iov;

	/* Always the control thread's. */
	bool busy;
	uint64_t touched_bytes; /* of the buffer */
};

struct copier {
	struct copier_options options;
	uint64_t chunk_bytes;
	char *buffers;
	bool stopping; /* reactors look, with load_once() */
	struct throttle_source source;
	struct throttle_debt debt;

	unsigned busy_count, next_reactor;
	struct error failure;
	struct condition *changed, own_condition;
	struct chunk chunks[CHUNK_COUNT];
};

static int explain(const struct chunk *chunk, struct error *err)
{
	const struct copier_options *options = &chunk->copier->options;
	bool read = chunk->io.op == BDEV_READ;

	return error_set(err, chunk->status, "cannot %s bdev %s at byte %" PRIu64 ": %s",
			 read ? "read" : "write", bdev_of(read ? options->from : options->to)->name,
			 read ? chunk->from_offset : chunk->to_offset + chunk->written,
			 strerror(-chunk->status));
}

void copier_count(const struct copier *copier, uint64_t bytes)
{
	if (copier->options.job && !copier->options.is_uncounted)
		job_advance(copier->options.job, bytes);
	if (copier->options.count)
		*copier->options.count += bytes;
}

static void take_back(struct message *message)
{
	struct chunk *chunk = container_of(message, struct chunk, message);
	struct copier *copier = chunk->copier;

	if (chunk->status && !copier->failure.code)
		explain(chunk, &copier->failure);
	copier_count(copier, chunk->written);
	chunk->busy = false;
	copier->busy_count--;
	condition_broadcast(copier->changed);
}

/* On a reactor. */

static void transferred(struct bdev_io *io, int status)
{
	struct chunk *chunk = container_of(io, struct chunk, io);
	const struct copier_options *options = &chunk->copier->options;

	timer_stop(&chunk->overdue);
	if (status && io->op != BDEV_READ && options->write_failed)
		options->write_failed(options->arg, status);
	chunk->status = status;
	if (!status && io->op != BDEV_READ)
		chunk->written += io->length;
	defer(&chunk->next_write);
}

static void write_is_overdue(struct timer *timer)
{
	const struct copier *copier = container_of(timer, struct chunk, overdue)->copier;

	copier->options.write_failed(copier->options.arg, -ETIMEDOUT);
}

static void submit(struct chunk *chunk, enum bdev_op op, uint64_t length)
{
	const struct copier_options *options = &chunk->copier->options;
	bool zeroes = op == BDEV_WRITE_ZEROES;

	chunk->iov = (struct iovec){chunk->buffer + chunk->written, length};
	chunk->io = (struct bdev_io){
		.op = op,
		.flags = zeroes ? BDEV_IO_MAY_UNMAP : 0,
		.offset = options->start + (op == BDEV_READ ? chunk->from_offset
							    : chunk->to_offset + chunk->written),
		.length = length,
		.iov = &chunk->iov,
		.iov_count = !zeroes,
		.done = transferred,
	};
	if (op == BDEV_READ && options->from_pauser)
		chunk->io.flags = BDEV_IO_PAUSER;
	if (op != BDEV_READ && options->write_timeout_us)
		timer_start(&chunk->overdue,
			    reactor_now() + env_ticks_from_us(options->write_timeout_us));
	throttle_source = &chunk->copier->source;
	bdev_submit(bdev_channel(op == BDEV_READ ? options->from : options->to), &chunk->io);
	throttle_source = NULL;
}

static bool grain_is_zero(const struct chunk *chunk, uint64_t at)
{
	const char *grain = chunk->buffer + at;
	uint64_t length = MIN(chunk->copier->options.grain, chunk->length - at);

	return bytes_are_zero(grain, length);
}

/* Writes the next run of data, or of zeros. */
static void write_next(struct deferred *deferred)
{
	struct chunk *chunk = container_of(deferred, struct chunk, next_write);
	const struct copier_options *options = &chunk->copier->options;
	uint64_t grain = options->grain, end = chunk->length;
	bool zero = !chunk->has_data;

	if (!chunk->status && !chunk->written && options->source_is_current &&
	    !options->source_is_current(options)) {
		chunk->io.op = BDEV_READ;
		chunk->status = -ESTALE;
	}
	if (chunk->status || chunk->written == chunk->length ||
	    load_once(chunk->copier->stopping)) {
		if (options->lock)
			range_lock_release(options->lock, &chunk->hold);
		gate_leave(&chunk->gate, 1);
		chunk->message.deliver = take_back;
		control_post(&chunk->message);
		return;
	}
	if (chunk->has_data && grain) {
		zero = grain_is_zero(chunk, chunk->written);
		end = chunk->written;
		do
			end = MIN(end + grain, chunk->length);
		while (end < chunk->length && grain_is_zero(chunk, end) == zero);
	}
	submit(chunk, zero ? BDEV_WRITE_ZEROES : BDEV_WRITE, end - chunk->written);
}

/* A pause of the source may be waiting for a change that is waiting for this range. */
static void read_chunk(struct message *granted)
{
	struct chunk *chunk = container_of(granted, struct chunk, hold.granted);
	const struct copier_options *options = &chunk->copier->options;

	if (options->lock && bdev_channel(options->from)->paused && !options->from_pauser) {
		range_lock_release(options->lock, &chunk->hold);
		timer_start(&chunk->retry, reactor_now() + env_ticks_from_us(PAUSE_RECHECK_US));
		return;
	}
	submit(chunk, BDEV_READ, chunk->length);
}

static void take_range(struct timer *retry)
{
	struct chunk *chunk = container_of(retry, struct chunk, retry);
	struct range_lock *lock = chunk->copier->options.lock;

	if (!lock || range_lock_take(lock, &chunk->hold))
		read_chunk(&chunk->hold.granted);
}

static void begin(struct message *message)
{
	struct chunk *chunk = container_of(message, struct chunk, message);

	if (!chunk->has_data) {
		write_next(&chunk->next_write);
		return;
	}
	/* Some devices leave a read's buffer alone. */
	memset(chunk->buffer, 0, chunk->length);
	take_range(&chunk->retry);
}

/* In the fiber. */

const struct copier_options *copier_options(const struct copier *copier)
{
	return &copier->options;
}

int copier_open(const struct copier_options *options, struct copier **opened, struct error *err)
{
	uint64_t chunk_bytes = MAX(CHUNK_BYTES, options->grain);
	char *buffers = lazy_map(CHUNK_COUNT * chunk_bytes);

	if (!buffers)
		return error_set(err, -ENOMEM, "there is no memory to copy with");

	struct copier *copier = *opened = zalloc_aligned(sizeof(*copier));

	copier->options = *options;
	copier->source.debt = &copier->debt;
	copier->source.exempt_from = options->is_unlimited ? bdev_of(options->from) : NULL;
	copier->chunk_bytes = chunk_bytes;
	copier->buffers = buffers;
	copier->changed = options->job ? &options->job->changed : &copier->own_condition;
	for (unsigned i = 0; i < CHUNK_COUNT; i++)
		copier->chunks[i] = (struct chunk){.copier = copier,
						   .buffer = buffers + i * chunk_bytes,
						   .next_write.run = write_next,
						   .overdue.expired = write_is_overdue,
						   .retry.expired = take_range};
	return 0;
}

/* A take-over does not wait for a bdev's rate limit. */
static void await_change_wait(struct copier *copier)
{
	bool drains = copier->options.job && job_must_rest(copier->options.job);

	if (drains)
		throttle_drain_begin(&copier->source, 0);
	condition_wait(copier->changed, WAIT_FOREVER);
	if (drains)
		throttle_drain_end(&copier->source);
}

/* Returns the first failure, with no more than so many chunks under way unless there is one. */
static int thin_out_wait(struct copier *copier, unsigned most)
{
	for (;;) {
		if (!copier->failure.code && copier->options.job)
			job_check(copier->options.job, &copier->failure);
		if (copier->failure.code || copier->busy_count <= most)
			return copier->failure.code;
		await_change_wait(copier);
	}
}

void copier_pace_wait(struct copier *copier, uint64_t bytes)
{
	struct job *job = copier->options.job;

	while (job && !job_admit_wait(job, bytes) && !thin_out_wait(copier, 0))
		job_rest_wait(job);
}

/* At a low rate, small chunks keep the flow even. */
static uint64_t longest_transfer(const struct copier *copier)
{
	const struct job *job = copier->options.job;
	uint64_t unit = MAX(copier->options.grain, COPIER_GRAIN);
	uint64_t share = job ? job->mbytes_per_sec * MiB / PACED_CHUNKS_PER_SECOND : 0;

	return share ? MIN(MAX(round_down(share, unit), unit), copier->chunk_bytes)
		     : copier->chunk_bytes;
}

static struct chunk *take_chunk(struct copier *copier)
{
	struct chunk *chunk = copier->chunks;

	while (chunk->busy)
		chunk++;
	chunk->busy = true;
	chunk->reactor = reactor_at(copier->next_reactor++ % reactor_count());
	chunk->written = chunk->status = 0;
	chunk->message.deliver = begin;
	gate_enter(&chunk->gate, 1);
	copier->busy_count++;
	return chunk;
}

/* The page faults of all the buffers would keep a reactor from its guests for some 10 ms. */
static void touch_buffer(struct chunk *chunk)
{
	if (!chunk->has_data || chunk->length <= chunk->touched_bytes)
		return;
	memset(chunk->buffer + chunk->touched_bytes, 0, chunk->length - chunk->touched_bytes);
	chunk->touched_bytes = chunk->length;
}

/*
 * A change may have filled the hole since it was found. This leaves the chunk with the range held
 * and only what is still a hole, or else with data to copy.
 */
static void confirm_hole_wait(struct chunk *chunk)
{
	const struct copier_options *options = &chunk->copier->options;
	uint64_t length = chunk->length;

	range_lock_take_wait(options->lock, &chunk->hold);
	if (!bdev_extent_wait(options->from, options->start + chunk->from_offset, &length) &&
	    (length == chunk->length || length >= COPIER_GRAIN)) {
		if (length < chunk->length)
			chunk->length = round_down(length, COPIER_GRAIN);
		return;
	}
	range_lock_release(options->lock, &chunk->hold);
	chunk->has_data = true;
	chunk->hold.length = chunk->length = MIN(chunk->length, longest_transfer(chunk->copier));
}

static int hand_out_wait(struct copier *copier, bool has_data, uint64_t from_offset,
			 uint64_t to_offset, uint64_t length)
{
	const struct copier_options *options = &copier->options;
	bool transfers = has_data || !bdev_supports(bdev_of(options->to), BDEV_WRITE_ZEROES);

	for (uint64_t at = 0, step; at < length; at += step) {
		step = MIN(length - at, transfers ? longest_transfer(copier) : ZEROING_BYTES);
		if (options->lock)
			step = MIN(step, RANGE_LOCK_ZONE - (to_offset + at) % RANGE_LOCK_ZONE);
		copier_pace_wait(copier, transfers ? step : 0);
		if (thin_out_wait(copier, CHUNK_COUNT - 1))
			break;

		struct chunk *chunk = take_chunk(copier);

		chunk->has_data = has_data;
		chunk->from_offset = from_offset + at;
		chunk->to_offset = to_offset + at;
		chunk->length = step;
		chunk->hold = (struct range_hold){.offset = chunk->to_offset,
						  .length = step,
						  .granted.deliver = read_chunk,
						  .tags = options->lock_tags};
		if (options->lock && !has_data)
			confirm_hole_wait(chunk);
		step = chunk->length;
		touch_buffer(chunk);
		reactor_post(chunk->reactor, &chunk->message);
		fiber_share_wait();
	}
	return copier->failure.code;
}

int copier_copy_wait(struct copier *copier, uint64_t from_offset, uint64_t to_offset,
		     uint64_t length)
{
	return hand_out_wait(copier, true, from_offset, to_offset, length);
}

int copier_zero_wait(struct copier *copier, uint64_t to_offset, uint64_t length)
{
	return hand_out_wait(copier, false, to_offset, to_offset, length);
}

/* A drain lets through what a bdev's rate limit is holding back. */
static void give_up_wait(struct copier *copier)
{
	store_once(copier->stopping, true);
	for (struct chunk *chunk = copier->chunks; chunk < copier->chunks + CHUNK_COUNT; chunk++)
		if (chunk->busy)
			throttle_drain_wait(&copier->source, chunk->reactor, &chunk->gate,
					    WAIT_FOREVER);
	while (copier->busy_count)
		condition_wait(copier->changed, WAIT_FOREVER);
}

int copier_close_wait(struct copier *copier, struct error *err)
{
	int rc = thin_out_wait(copier, 0);

	if (rc) {
		give_up_wait(copier);
		error_set(err, rc, "%s", copier->failure.message);
	}
	lazy_unmap(copier->buffers, CHUNK_COUNT * copier->chunk_bytes);
	free(copier);
	return rc;
}
