/*
 * A connection to a Ceph cluster. Each has a thread that makes librbd's calls for the reactors,
 * since those allocate and take locks, and whose cores librados's own threads inherit.
 */
#pragma once

#include "ceph.h"

#include <jansson.h>
#include <penstock/control.h>
#include <pthread.h>

/* As given to bdev_rbd_register_cluster. Each may be NULL. */
struct cluster_options {
	const char *name, *user_id, *config_file, *key_file, *core_mask;
	json_t *config_param;
};

struct connection {
	rados_t rados;
	struct reactor *submitter; /* post to it what is to run on the connection's thread */

	/* The control thread's. */
	struct ref ref;
	bool is_blocklisted;
	struct list images; /* that use it */
	pthread_t thread;
	struct message quit;
};

/* Returns it held. */
struct connection *connection_open_wait(const struct cluster_options *options, struct error *err);
void connection_put_wait(struct connection *connection);
