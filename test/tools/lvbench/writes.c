/* A fixed number of writes at a fixed depth, from the first reactor. */
#include "bench.h"

#include <penstock/env.h>

#define MAX_DEPTH 128

static struct {
	const struct writes *writes;
	struct bdev_desc *desc;
	struct iovec iov;
	struct bdev_io ios[MAX_DEPTH];
	struct bdev_io_list idle;
	uint64_t submitted, completed;
	struct poller poller;
	struct completion finished;
} run;

static void done(struct bdev_io *io, int status)
{
	if (status)
		die("a write failed");
	bdev_io_list_append(&run.idle, io);
	if (++run.completed < run.writes->count)
		return;
	poller_stop(&run.poller);
	completion_signal(&run.finished);
}

static unsigned submit_idle(struct poller *poller)
{
	const struct writes *writes = run.writes;
	struct bdev_io_list idle = run.idle;
	struct bdev_io *io;

	(void)poller;
	run.idle = (struct bdev_io_list){0}; /* one batch for each poll, as from a guest's queue */
	while (run.submitted < writes->count && (io = bdev_io_list_take(&idle))) {
		uint64_t index = run.submitted++;

		*io = (struct bdev_io){.op = BDEV_WRITE,
				       .offset = writes->offsets
							 ? writes->offsets[index]
							 : writes->start + index * writes->stride,
				       .flags = writes->flags,
				       .length = writes->block_size,
				       .iov = &run.iov,
				       .iov_count = 1,
				       .done = done};
		bdev_submit(bdev_channel(run.desc), io);
	}
	return 1;
}

static void start(void *arg)
{
	(void)arg;
	run.poller.poll = submit_idle;
	poller_start(&run.poller);
}

double write_wait(struct lvol *volume, const struct writes *writes)
{
	run = (typeof(run)){.writes = writes,
			    .iov = {env_map(writes->block_size, ENV_ANY_NODE), writes->block_size}};
	if (!run.iov.iov_base)
		die("out of memory");
	run.desc = open_bdev_wait(lvol_bdev(volume)->name, BDEV_ACCESS_WRITE);
	for (unsigned i = 0; i < MIN(writes->depth, MAX_DEPTH); i++)
		bdev_io_list_append(&run.idle, &run.ios[i]);

	uint64_t start_ticks = env_ticks();

	reactor_call_wait(reactor_at(0), start, NULL);
	completion_wait(&run.finished);

	double seconds = seconds_since(start_ticks);

	bdev_close_wait(run.desc);
	env_unmap(run.iov.iov_base, writes->block_size);
	return seconds;
}
