/*
 * Between fio's threads and the block layer. Their headers clash, so engine.c sees only fio's, the
 * other files only ours, and this one has nothing of either.
 *
 * Functions that can fail log why, and return a negative errno value.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* runtime.c */

/*
 * The first call starts the block layer, which then lasts until the process exits, so that a job
 * finds what an earlier one wrote. Later calls must ask for the same. `cores` may be NULL.
 */
int runtime_start(const char *config_path, const char *cores);

/* Runs `run_wait` in a fiber, and blocks until it returns. */
int runtime_call(int (*run_wait)(void *arg), void *arg);

/* The block layer is not stopped at exit while a job, which fio has given up on, still uses it. */
void runtime_count_users(int change);

int runtime_bdev_size(const char *name, uint64_t *size);

/* port.c: one job's way to its bdevs. One thread uses it. */

struct port;

enum port_op { PORT_READ, PORT_WRITE, PORT_FLUSH, PORT_UNMAP };

struct port *port_create(unsigned depth);

/* Both wait for what is in flight. */
void port_destroy(struct port *port);
void port_free_buffers(struct port *port);

void *port_allocate_buffers(struct port *port, size_t size);

/* Returns the number by which port_queue() knows the bdev. It stays open as long as the port. */
int port_open(struct port *port, const char *name, bool writes);

struct port_request {
	unsigned slot; /* below the depth, and not in flight */
	unsigned bdev;
	enum port_op op;
	bool durable;
	void *buffer;
	uint64_t offset, length;
	void *tag;
};

void port_queue(struct port *port, const struct port_request *request);
void port_commit(struct port *port);

/* Waits until `min` requests have finished, or the time is up. Returns how many have. */
unsigned port_await(struct port *port, unsigned min, uint64_t timeout_us);

/* The tag of the oldest of those. */
void *port_take(struct port *port, int *status);
