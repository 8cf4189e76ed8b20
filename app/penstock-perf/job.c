/*
 * A job on its reactor. Either each request that finishes is sent again at once, or requests arrive
 * at a given rate and at random times, whatever the disk does.
 *
 * The clock is read once for a batch. A latency runs from the poll that submitted a request to the
 * one that found it finished. Where an arrival finds the whole depth in flight, its wait counts
 * too.
 */
#include "perf.h"

#include <inttypes.h>
#include <math.h>
#include <penstock/env.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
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

/* The last part of the buffer comes first, so that no segment can be joined to the next. */
static void divide_buffer(struct request *request, struct iovec *segments)
{
	request->io.iov = segments;
	request->io.iov_count = segment_count();
	for (size_t left = request->buffer.iov_len; left;) {
		size_t length = MIN(left, options.segment_bytes);

		left -= length;
		*segments++ = (struct iovec){(char *)request->buffer.iov_base + left, length};
	}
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
	job->arrivals.idle = zalloc_aligned(options.depth * sizeof(*job->arrivals.idle));
	job->segments = zalloc_aligned(sizeof(*job->segments) * options.depth * segment_count());
	for (unsigned i = 0; i < options.depth; i++) {
		struct request *request = &job->requests[i];

		request->job = job;
		request->index = i;
		request->io.op = options.workload->op;
		request->io.length = request->io.op == BDEV_FLUSH ? 0 : options.io_bytes;
		if (!has_payload())
			continue;
		request->buffer =
			(struct iovec){job->buffers + i * options.io_bytes, options.io_bytes};
		divide_buffer(request, job->segments + (size_t)i * segment_count());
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
	free(job->arrivals.idle);
	free(job->segments);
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

static bool may_send(const struct job *job)
{
	return likely(!job->stopping && (!job->failed || options.survive_errors));
}

static void send_batch(struct job *job, struct request *const *requests, unsigned count)
{
	if (!options.workload->verifies)
		choose(job, requests, count);
	store_once(job->in_flight, job->in_flight + count);
	job->disk->ops->submit(job, requests, count);
}

/* A request may finish while others are being submitted, so those are listed apart from `batch`. */
static struct request **spare_list(const struct job *job)
{
	return job->batch + options.depth;
}

/* The gaps are exponential, like those between the requests of independent users. */
static void draw_arrival(struct job *job)
{
	double uniform = (double)((next_random(&job->random) >> 11) + 1) / (double)BIT(53);

	job->arrivals.next_ticks +=
		(uint64_t)(-log(uniform) * (double)env_ticks_per_second() / job->disk->rate);
}

static unsigned send_arrivals(struct job *job)
{
	struct arrivals *arrivals = &job->arrivals;
	struct request **requests = spare_list(job);
	uint64_t now = env_ticks();
	unsigned count = 0;

	for (; arrivals->next_ticks <= now && arrivals->idle_count; draw_arrival(job)) {
		requests[count] = arrivals->idle[--arrivals->idle_count];
		requests[count++]->started_ticks = arrivals->overdue ? arrivals->next_ticks : now;
	}
	arrivals->overdue = arrivals->next_ticks <= now;
	if (count)
		send_batch(job, requests, count);
	return count;
}

/* Takes requests that are ready to be sent. */
static void reuse(struct job *job, struct request *const *requests, unsigned count)
{
	if (!job->disk->rate) {
		send_batch(job, requests, count);
		return;
	}
	for (unsigned i = 0; i < count; i++)
		job->arrivals.idle[job->arrivals.idle_count++] = requests[i];
}

static unsigned take_finished(struct job *job)
{
	struct request **requests = spare_list(job);
	unsigned count = job->batch_count;

	if (!count)
		return 0;
	memcpy(requests, job->batch, count * sizeof(*requests));
	job->batch_count = 0;
	account(job, requests, count, env_ticks());
	store_once(job->completions, job->completions + count);
	store_once(job->in_flight, job->in_flight - count);
	if (!may_send(job))
		return count;
	for (unsigned i = 0; options.workload->verifies && i < count; i++)
		verify_advance(requests[i]);
	reuse(job, requests, count);
	return count;
}

/* Stops polling until the disk interrupts or the next request arrives, as an idle guest does. */
static void doze(struct job *job)
{
	const struct disk_ops *ops = job->disk->ops;
	struct arrivals *arrivals = &job->arrivals;

	if (ops->reap && ops->want_interrupt) {
		ops->want_interrupt(job, true);
		ops->reap(job);
		if (job->batch_count) {
			ops->want_interrupt(job, false);
			return;
		}
	} else if (ops->reap && job->in_flight) {
		return;
	}
	if (job->disk->rate && may_send(job) && !arrivals->overdue)
		timer_start(&arrivals->timer, arrivals->next_ticks);
	poller_stop(&job->poller);
}

static void interrupted(struct watch *watch, uint32_t events)
{
	struct job *job = container_of(watch, struct job, interrupt);

	(void)events;
	job->disk->ops->want_interrupt(job, false);
	poller_start(&job->poller);
}

static void arrival_is_due(struct timer *timer)
{
	poller_start(&container_of(timer, struct job, arrivals.timer)->poller);
}

static unsigned poll_job(struct poller *poller)
{
	struct job *job = container_of(poller, struct job, poller);

	if (job->disk->ops->reap)
		job->disk->ops->reap(job);

	unsigned count = take_finished(job);

	if (job->disk->rate && may_send(job))
		count += send_arrivals(job);
	if (!count && options.interrupts)
		doze(job);
	return count;
}

void job_start(struct job *job)
{
	struct request **requests = spare_list(job);
	const struct disk *disk = job->disk;

	job->began_ticks = job->arrivals.next_ticks = env_ticks();
	job->poller.poll = poll_job;
	job->interrupt.ready = interrupted;
	job->arrivals.timer.expired = arrival_is_due;
	if (options.interrupts && disk->ops->want_interrupt) {
		int rc = watch_start(&job->interrupt, job->interrupt_fd, EPOLLIN | EPOLLET);

		if (rc) {
			job_fail(job, rc, "cannot wait for its interrupts: %s", strerror(-rc));
			return;
		}
	}
	for (unsigned i = 0; i < disk->depth; i++) {
		requests[i] = &job->requests[i];
		requests[i]->started_ticks = job->began_ticks;
		if (options.workload->verifies)
			verify_begin(requests[i]);
	}
	if (disk->rate)
		draw_arrival(job);
	poller_start(&job->poller);
	reuse(job, requests, disk->depth);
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
	watch_stop(&job->interrupt);
	timer_stop(&job->arrivals.timer);
	poller_stop(&job->poller);
}
