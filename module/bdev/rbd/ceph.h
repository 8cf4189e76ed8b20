/*
 * librbd and librados, loaded when they are first needed. Linking them would cost every daemon
 * start-up time and memory, and every host the packages.
 */
#pragma once

#include <penstock/util.h>
#include <rbd/librbd.h>

/* What every call on a connection gets, for good, once Ceph has fenced it off. */
#define EBLOCKLISTED ESHUTDOWN

/* clang-format off */
#define CEPH_FUNCTIONS(each) \
	each(rados_create) \
	each(rados_conf_read_file) \
	each(rados_conf_set) \
	each(rados_connect) \
	each(rados_shutdown) \
	each(rados_ioctx_create) \
	each(rados_ioctx_destroy) \
	each(rbd_open) \
	each(rbd_open_read_only) \
	each(rbd_close) \
	each(rbd_stat) \
	each(rbd_resize2) \
	each(rbd_update_watch) \
	each(rbd_update_unwatch) \
	each(rbd_invalidate_cache) \
	each(rbd_get_features) \
	each(rbd_lock_acquire) \
	each(rbd_lock_release) \
	each(rbd_lock_break) \
	each(rbd_lock_get_owners) \
	each(rbd_lock_get_owners_cleanup) \
	each(rbd_is_exclusive_lock_owner) \
	each(rbd_metadata_get) \
	each(rbd_metadata_set) \
	each(rbd_config_image_list) \
	each(rbd_config_image_list_cleanup) \
	each(rbd_aio_create_completion) \
	each(rbd_aio_get_return_value) \
	each(rbd_aio_release) \
	each(rbd_aio_readv) \
	each(rbd_aio_writev) \
	each(rbd_aio_discard) \
	each(rbd_aio_write_zeroes)
/* clang-format on */

#define CEPH_POINTER(name) typeof(name) *(name);

extern struct ceph_functions {
	CEPH_FUNCTIONS(CEPH_POINTER)
} ceph;

/* Fills in `ceph`. It blocks, and any thread may call it. */
int ceph_load(struct error *err);
