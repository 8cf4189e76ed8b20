/* A reactor's queue to the kernel, and the two interfaces that can be behind it. */
#pragma once

#include "file.h"

#include <penstock/spin.h>

/* The most that a reactor copies itself for one request to a file in memory. */
#define FILE_MAX_INLINE_BYTES (256 * KiB)

struct file_engine {
	/* Allocates a queue and sets its `ready_fd`, or returns NULL and sets errno. */
	struct file_queue *(*create)(void);
	void (*destroy)(struct file_queue *queue);
	/* Optional; on the reactor. Confines the kernel's worker threads to these cores. */
	void (*place_workers)(struct file_queue *queue, const cpu_set_t *cores);

	bool (*add)(struct file_queue *queue, const struct image *image, struct bdev_io *io);
	/* Tells the kernel of what was added. False where some of it must be offered again. */
	bool (*submit)(struct file_queue *queue);
	/* Calls file_queue_answered() for some finished requests, and returns how many. */
	unsigned (*reap)(struct file_queue *queue);
};

extern const struct file_engine file_uring_engine, file_aio_engine;

struct file_queue {
	const struct file_engine *engine;
	unsigned in_flight;
	bool must_submit;
	int ready_fd; /* has an edge for each completion, and is never read */
	struct spin spin;
	struct deferred batch;
	struct poller poller;
	struct watch watch;
};
