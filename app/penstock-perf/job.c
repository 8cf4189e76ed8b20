/*
 * A job on its reactor: a closed loop, in which each request that finishes is sent again.
 *
 * The clock is read once for a batch. A latency runs from the poll that submitted a request to the
 * one that found it finished, so the mean is always the depth over the rate.
 */
#include "perf.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#define PAGE_BYTES 4096
#define MIN_BLOCK_BYTES 512

static bool has_payload(void)
{
	return options.workload->op == BDEV_READ || options.workload->op == BDEV_WRITE;
}

size_t job_buffer_bytes(void)
{
	return round_up(has_payload() ? options.depth * options.io_bytes : 1, PAGE_BYTES);
}

static int count_positions(struct job *job, struct error *err)
{
	const struct disk *disk = job->disk;
	uint64_t span = MIN(disk->size, options.span_bytes ?: UINT64_MAX);
	uint64_t needed = options.workload->verifies ? options.depth * disk->job_count : 1;

	if (!is_power_of_two(disk->block_size) || disk->block_size < MIN_BLOCK_BYTES)
		return error_set(err, -EPROTO, "it claims to have blocks of %u bytes",
				 disk->block_size);
	if (options.io_bytes % disk->block_size)
		return error_set(err, -EINVAL, "-o must be a multiple of its %u-byte blocks",
				 disk->block_size);
	job->positions = span / options.io_bytes;
	if (job->positions < needed)
		return error_set(err, -ERANGE,
				 "%" PRIu64 " bytes do not hold %" PRIu64 " of %" PRIu64
				 "; lower -o%s",
				 span, needed, options.io_bytes, needed > 1 ? " or -q" : "");
	job->position = job->positions / disk->job_count * job->index;
	return 0;
}

int job_prepare(struct job *job, struct error *err)
{
	if (count_positions(job, err))
		return err->code;
	/* What an earlier run left on the disk must not pass for this one's. */
	if (getrandom(&job->salt, sizeof(job->salt), 0) < 0)
		return error_set(err, -errno, "cannot get a random number: %m");
	job->random = job->salt;
	job->requests = zalloc_aligned(options.depth * sizeof(*job->requests));
	job->batch = zalloc_aligned(2 * options.depth * sizeof(*job->batch));
	for (unsigned i = 0; i < options.depth; i++) {
		struct request *request = &job->requests[i];

		request->job = job;
		request->index = i;
		request->io.op = options.workload->op;
		request->io.length = request->io.op == BDEV_FLUSH ? 0 : options.io_bytes;
		if (!has_payload())
			continue;
		request->iov =
			(struct iovec){job->buffers + i * options.io_bytes, options.io_bytes};
		request->io.iov = &request->iov;
		request->io.iov_count = 1;
	}
	/* Some devices take a short cut with zeros. */
	for (size_t i = 0; i < job_buffer_bytes() / sizeof(uint64_t); i++)
		((uint64_t *)job->buffers)[i] = next_random(&job->random);
	return 0;
}

void job_destroy(struct job *job)
{
	free(job->requests);
	free(job->batch);
}

void job_fail(struct job *job, int code, const char *format, ...)
{
	va_list arguments;

	if (job->failed)
		return;
	job->failure.code = code;
	va_start(arguments, format);
	vsnprintf(job->failure.message, sizeof(job->failure.message), format, arguments);
	va_end(arguments);
	store_release(job->failed, true);
}

static void choose(struct job *job, struct request *const *requests, unsigned count)
{
	const struct workload workload = *options.workload;
	uint64_t state = job->random, position = job->position, positions = job->positions;
	uint64_t stride = requests[0]->io.length;
	uint64_t reads_below = BIT(32) * options.read_percent / 100;

	for (unsigned i = 0; i < count; i++) {
		struct request *request = requests[i];
		uint64_t random = next_random(&state);

		if (workload.random)
			position = (unsigned __int128)random * positions >> 64;
		request->offset = position * stride;
		if (++position == positions)
			position = 0;
		if (workload.mixed)
			request->io.op = (uint32_t)random < reads_below ? BDEV_READ : workload.op;
	}
	job->random = state;
	job->position = position;
}

static COLD void note_failure(struct job *job, const struct request *request)
{
	static const char *const names[BDEV_OP_COUNT] = {"read", "write", "flush", "unmap",
							 "write of zeros"};

	job->result.errors++;
	if (request->status)
		job_fail(job, request->status, "a %s at byte %" PRIu64 " failed: %s",
			 names[request->io.op], request->offset, strerror(-request->status));
}

/* Requests that were sent together mostly come back together, and are counted together. */
static void account(struct job *job, struct request *const *requests, unsigned count, uint64_t now)
{
	bool verifies = options.workload->verifies;
	uint64_t started = 0, alike = 0;

	for (unsigned i = 0; i < count; i++) {
		struct request *request = requests[i];

		if (unlikely(request->status || (verifies && !verify_check(request)))) {
			note_failure(job, request);
		} else if (likely(request->started_ticks == started)) {
			alike++;
		} else if (!job->stopping) {
			latency_add(&job->result.latency, now - started, alike);
			started = request->started_ticks;
			alike = 1;
		}
		request->started_ticks = now;
	}
	latency_add(&job->result.latency, now - started, alike);
}

static unsigned poll_job(struct poller *poller)
{
	struct job *job = container_of(poller, struct job, poller);
	const struct disk_ops *ops = job->disk->ops;

	if (ops->reap)
		ops->reap(job);

	unsigned count = job->batch_count;

	if (!count)
		return 0;

	/* A request may finish while the batch is being submitted, so that is done from a copy. */
	struct request **requests = job->batch + options.depth;

	memcpy(requests, job->batch, count * sizeof(*requests));
	job->batch_count = 0;
	account(job, requests, count, env_ticks());
	store_once(job->completions, job->completions + count);
	if (unlikely(job->stopping || (job->failed && !options.survive_errors))) {
		store_once(job->in_flight, job->in_flight - count);
		return count;
	}
	if (options.workload->verifies)
		for (unsigned i = 0; i < count; i++)
			verify_advance(requests[i]);
	else
		choose(job, requests, count);
	ops->submit(job, requests, count);
	return count;
}

void job_start(struct job *job)
{
	struct request **requests = job->batch + options.depth;

	job->began_ticks = env_ticks();
	for (unsigned i = 0; i < options.depth; i++) {
		requests[i] = &job->requests[i];
		requests[i]->started_ticks = job->began_ticks;
		if (options.workload->verifies)
			verify_begin(requests[i]);
	}
	if (!options.workload->verifies)
		choose(job, requests, options.depth);
	store_once(job->in_flight, options.depth);
	job->poller.poll = poll_job;
	poller_start(&job->poller);
	job->disk->ops->submit(job, requests, options.depth);
}

void job_begin_counting(struct job *job)
{
	memset(&job->result.latency, 0, sizeof(job->result.latency));
	job->began_ticks = env_ticks();
}

void job_stop(struct job *job)
{
	job->stopping = true;
	job->result.ticks = env_ticks() - job->began_ticks;
}

void job_detach(struct job *job)
{
	poller_stop(&job->poller);
}
