/*
 * A connection to a Ceph cluster. Each has a thread that makes librbd's calls for the reactors,
 * since those allocate and take locks, and whose cores librados's own threads inherit.
 */
#pragma once

#include "ceph.h"

#include <jansson.h>
#include <penstock/config.h>
#include <penstock/control.h>
#include <pthread.h>

/* As given to bdev_rbd_register_cluster. Each may be NULL. */
struct cluster_options {
	const char *name, *user_id, *config_file, *key_file, *core_mask;
	json_t *config_param;
};

struct cluster {
	rados_t rados;
	struct reactor *submitter; /* post to it what is to run on the cluster's thread */

	/* The control thread's. */
	json_t *params; /* the options; one that has no name belongs to a single bdev */
	struct ref ref;
	pthread_t thread;
	struct message quit;
	struct config_object config;
	struct list link;
};

/* These return a cluster that the caller uses until cluster_put_wait(). */
struct cluster *cluster_connect_wait(const struct cluster_options *options, struct error *err);
struct cluster *cluster_get(const char *name, struct error *err);
void cluster_put_wait(struct cluster *cluster);

/* Adds the parameters of bdev_rbd_create that lead to this cluster. Replies carry no secret. */
void cluster_add_params(const struct cluster *cluster, json_t *params, bool with_secrets);

extern const struct config_kind cluster_kind;
