/*
 * The quiet guest. A wait counts from when the request was due, so that it includes any time for
 * which the reactor was kept from submitting it.
 */
#include "bench.h"

#include <penstock/env.h>

#define THINK_US 250
#define BLOCK_BYTES (4 * KiB)
#define WRITTEN_BYTES MiB	/* at the start of the volume, for reads and overwrites */
#define FRESH_STRIDE (64 * KiB) /* so that some first writes take a cluster, and all a granule */

struct stream {
	struct bdev_io io;
	struct timer timer;
	uint64_t due_ticks, count;
	uint64_t longest_ticks;
};

static struct {
	struct bdev_desc *desc;
	_Alignas(4096) char data[WRITTEN_BYTES];
	struct iovec iov;
	struct stream streams[PROBE_COUNT];
	unsigned running;
	bool stopping;
} guest;

/* Returns whether to go on. */
static bool note_wait_over(struct stream *stream)
{
	uint64_t now_ticks = env_ticks();

	stream->longest_ticks = MAX(stream->longest_ticks, now_ticks - stream->due_ticks);
	stream->due_ticks = now_ticks + env_ticks_from_us(THINK_US);
	stream->count++;
	if (!load_once(guest.stopping))
		return true;
	__atomic_sub_fetch(&guest.running, 1, __ATOMIC_RELEASE);
	return false;
}

static void done(struct bdev_io *io, int status)
{
	struct stream *stream = container_of(io, struct stream, io);

	if (status)
		die("a request of the quiet guest failed");
	if (note_wait_over(stream))
		timer_start(&stream->timer, stream->due_ticks);
}

static void submit(struct timer *timer)
{
	struct stream *stream = container_of(timer, struct stream, timer);
	enum probe probe = stream - guest.streams;

	stream->io = (struct bdev_io){
		.op = probe == PROBE_READ ? BDEV_READ : BDEV_WRITE,
		.offset = probe == PROBE_FIRST_WRITE ? WRITTEN_BYTES + stream->count * FRESH_STRIDE
						     : stream->count * BLOCK_BYTES % WRITTEN_BYTES,
		.length = BLOCK_BYTES,
		.iov = &guest.iov,
		.iov_count = 1,
		.done = done};
	bdev_submit(bdev_channel(guest.desc), &stream->io);
}

static void start_requests(void *arg)
{
	(void)arg;
	for (struct stream *stream = guest.streams; stream < guest.streams + PROBE_CONTROL;
	     stream++) {
		stream->due_ticks = env_ticks();
		stream->timer.expired = submit;
		timer_start(&stream->timer, stream->due_ticks);
	}
}

/* It stands for a guest whose snapshot, or whose reconnection, is under way. */
static void watch_control_thread_wait(void *arg)
{
	struct stream *stream = arg;

	stream->due_ticks = env_ticks();
	do
		fiber_sleep_wait(THINK_US);
	while (note_wait_over(stream));
}

static void resume_wait(void)
{
	guest.stopping = false;
	guest.running = PROBE_COUNT;
	if (fiber_spawn(watch_control_thread_wait, &guest.streams[PROBE_CONTROL]) < 0)
		die("out of memory");
	reactor_call_wait(reactor_at(0), start_requests, NULL);
}

static void suspend_wait(void)
{
	store_once(guest.stopping, true);
	while (load_acquire(guest.running))
		fiber_sleep_wait(THINK_US);
}

void quiet_start_wait(const char *volume)
{
	guest.desc = open_bdev_wait(volume, BDEV_ACCESS_WRITE);
	guest.iov = (struct iovec){guest.data, BLOCK_BYTES};
	if (bdev_io_wait(guest.desc, BDEV_WRITE, 0, guest.data, 0, WRITTEN_BYTES) < 0)
		die("the quiet guest cannot write");
	resume_wait();
}

void quiet_stop_wait(void)
{
	suspend_wait();
	bdev_close_wait(guest.desc);
}

void quiet_collect_wait(double longest_ms[PROBE_COUNT])
{
	suspend_wait();
	for (unsigned i = 0; i < PROBE_COUNT; i++) {
		longest_ms[i] = (double)env_ticks_to_ns(guest.streams[i].longest_ticks) / 1e6;
		guest.streams[i].longest_ticks = 0;
	}
	resume_wait();
}
