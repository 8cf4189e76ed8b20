/* A Ceph cluster: how to reach it, and the connection that its bdevs share. */
#pragma once

#include "connection.h"

#include <penstock/config.h>

struct cluster {
	json_t *params; /* the options; one that has no name belongs to a single bdev */
	struct connection *connection;
	struct ref ref; /* locked while that is being replaced */
	struct config_object config;
	struct list link;
};

/* These return a cluster that the caller uses until cluster_put_wait(). */
struct cluster *cluster_connect_wait(const struct cluster_options *options, struct error *err);
struct cluster *cluster_get(const char *name, struct error *err);
void cluster_put_wait(struct cluster *cluster);

/* Its connection, held; a new one where the last has been blocklisted. */
struct connection *cluster_connection_wait(struct cluster *cluster, struct error *err);

/* Adds the parameters of bdev_rbd_create that lead to this cluster. Replies carry no secret. */
void cluster_add_params(const struct cluster *cluster, json_t *params, bool with_secrets);

extern const struct config_kind cluster_kind;
