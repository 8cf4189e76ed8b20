/*
 * The verify workload. Each request owns every nth place on the disk, so that none overlaps another
 * and a read has one right answer. At each place it writes, and reads back. From its second pass on
 * it first reads what the last pass left, which shows a write that was lost or went astray later.
 *
 * Data depends on the run, the pass and the place. A buffer is spoilt before it is read into.
 */
#include "perf.h"

#include <inttypes.h>
#include <string.h>

#define SPOILT 0xa5

static uint64_t first_offset(const struct request *request)
{
	return ((uint64_t)request->job->index * options.depth + request->index) * options.io_bytes;
}

static uint64_t seed_of(const struct request *request)
{
	uint64_t pass = request->verify.pass - (request->verify.step == STEP_READ_AGAIN);
	uint64_t state = request->job->salt ^ request->offset;

	state = next_random(&state) + pass;
	return next_random(&state);
}

static void set_step(struct request *request, int step)
{
	request->verify.step = step;
	request->io.op = step == STEP_WRITE ? BDEV_WRITE : BDEV_READ;
	if (step != STEP_WRITE) {
		memset(request->buffer.iov_base, SPOILT, request->buffer.iov_len);
		return;
	}

	uint64_t state = seed_of(request), *words = request->buffer.iov_base;

	for (size_t i = 0; i < request->buffer.iov_len / sizeof(*words); i++)
		words[i] = next_random(&state);
}

void verify_begin(struct request *request)
{
	request->offset = first_offset(request);
	set_step(request, STEP_WRITE);
}

void verify_advance(struct request *request)
{
	const struct job *job = request->job;

	if (request->verify.step != STEP_READ_BACK) {
		/* A write that failed is tried again, since the place may hold anything. */
		bool written = request->verify.step == STEP_WRITE && !request->status;

		set_step(request, written ? STEP_READ_BACK : STEP_WRITE);
		return;
	}
	request->offset += job->disk->job_count * options.depth * options.io_bytes;
	if (request->offset >= job->positions * options.io_bytes) {
		request->offset = first_offset(request);
		request->verify.pass++;
	}
	set_step(request, request->verify.pass ? STEP_READ_AGAIN : STEP_WRITE);
}

static COLD void complain(const struct request *request, size_t at, uint64_t expected)
{
	const uint8_t *got = request->buffer.iov_base, *want = (const uint8_t *)&expected;

	for (; got[at] == *want; at++)
		want++;

	/* The segments run from the buffer's end to its start. */
	size_t segment = (request->buffer.iov_len - 1 - at) / options.segment_bytes;
	size_t within = got + at - (const uint8_t *)request->io.iov[segment].iov_base;

	job_fail(request->job, -EILSEQ,
		 "verify: byte %" PRIu64 " reads %#04x, and %#04x was written%s",
		 request->offset + segment * options.segment_bytes + within, got[at], *want,
		 request->verify.step == STEP_READ_AGAIN ? " a pass earlier" : "");
}

bool verify_check(const struct request *request)
{
	if (request->verify.step == STEP_WRITE)
		return true;

	const uint64_t *words = request->buffer.iov_base;
	uint64_t state = seed_of(request);

	for (size_t i = 0; i < request->buffer.iov_len / sizeof(*words); i++) {
		uint64_t expected = next_random(&state);

		if (unlikely(words[i] != expected)) {
			complain(request, i * sizeof(*words), expected);
			return false;
		}
	}
	return true;
}
