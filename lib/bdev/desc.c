/* Descriptors: who has a bdev open, with what rights, and what a fiber can do through one. */
#include "internal.h"

#include <string.h>

#define ABANDONED_RECHECK_US 10000

static bool claims(enum bdev_access access)
{
	return access == BDEV_ACCESS_CLAIM || access == BDEV_ACCESS_CLAIM_READ;
}

int desc_check_beside(enum bdev_access access, const struct bdev_desc *other, struct error *err)
{
	if (access_writes(access) && claims(other->options.access))
		return error_set(err, -EPERM, "bdev %s is claimed by %s", other->bdev->name,
				 other->options.user);
	/* A writer writes nothing once its bdev has become read-only. */
	if (claims(access) && access_writes(other->options.access) &&
	    (!other->bdev->read_only || access_writes(access)))
		return error_set(err, -EPERM, "bdev %s is open for writing by %s",
				 other->bdev->name, other->options.user);
	return 0;
}

static int check_beside_all(const struct bdev *bdev, enum bdev_access access,
			    const struct bdev_desc *but, struct error *err)
{
	const struct bdev_desc *other;

	list_for_each(other, &bdev->descs, link)
		if ((!but || other != but) && desc_check_beside(access, other, err))
			return -EPERM;
	return 0;
}

static int check_access(const struct bdev *bdev, const struct bdev_open_options *options,
			struct error *err)
{
	if (bdev->ref.going)
		return error_set(err, -ENODEV, "bdev %s is being removed", bdev->name);
	/* Before a filter is inserted, and after it is taken out, its base has the users. */
	if (bdev->ops->is_filter && options->access != BDEV_ACCESS_READ)
		for_each_base(base, bdev)
			if (check_beside_all(base->bdev, base->options.access, base, err))
				return -EPERM;
	return options->to_insert ? 0 : check_beside_all(bdev, options->access, NULL, err);
}

static bool is_frozen(const struct bdev *bdev)
{
	return bdev->claim && (bdev->claim->options.access == BDEV_ACCESS_CLAIM_READ ||
			       bdev->claim->options.needs_contents);
}

int bdev_check_may_change(const struct bdev *bdev, struct error *err)
{
	if (bdev_move_sides(bdev))
		return error_set(err, -EBUSY,
				 "bdev %s is part of a move; complete or cancel that job first",
				 bdev->name);
	for (const struct bdev *top = NULL; (top = registry_next(top));)
		if (is_frozen(top) && bdev_stands_on(top, bdev))
			return check_beside_all(top, BDEV_ACCESS_WRITE, NULL, err);
	return 0;
}

static void find_claim(struct bdev *bdev)
{
	struct bdev_desc *desc;

	bdev->claim = NULL;
	list_for_each(desc, &bdev->descs, link)
		if (claims(desc->options.access))
			bdev->claim = desc;
}

/* Brings the claim and the channels into line with the descriptors that there are now. */
static void settle_wait(struct bdev *bdev)
{
	find_claim(bdev);
	if (!bdev->channels || !list_is_empty(&bdev->descs))
		return;
	while (bdev->queries) /* of a descriptor that has moved since */
		condition_wait(&bdev->queries_ended, WAIT_FOREVER);
	channels_destroy_wait(bdev);
}

struct bdev *desc_lock_bdev_wait(const struct bdev_desc *desc)
{
	for (;;) {
		struct bdev *bdev = desc->bdev;

		ref_lock_wait(&bdev->ref);
		if (desc->bdev == bdev)
			return bdev;
		ref_unlock(&bdev->ref);
	}
}

int bdev_open_wait(struct bdev *bdev, const struct bdev_open_options *options,
		   struct bdev_desc **desc, struct error *err)
{
	size_t channels_bytes = reactor_count() * sizeof(struct bdev_channel *);

	bdev_hold(bdev);
	ref_lock_wait(&bdev->ref);

	int rc = options->is_export && bdev_is_stopping()
			 ? error_set(err, -ECANCELED, "the daemon is stopping")
			 : check_access(bdev, options, err);

	if (!rc && !bdev->channels)
		rc = channels_create_wait(bdev, err);
	if (!rc) /* again, since a removal may have begun meanwhile */
		rc = check_access(bdev, options, err);
	if (!rc) {
		*desc = zalloc(sizeof(**desc) + channels_bytes);
		**desc = (struct bdev_desc){.bdev = bdev, .options = *options};
		memcpy((*desc)->channels, bdev->channels, channels_bytes);
		(*desc)->options.user = string_copy(options->user ? options->user : "another user");
		list_append(&bdev->descs, &(*desc)->link);
		cache_join(*desc);
	}
	settle_wait(bdev);
	ref_unlock(&bdev->ref);
	if (rc)
		bdev_release(bdev);
	return rc;
}

void bdev_close_wait(struct bdev_desc *desc)
{
	desc->closing = true;
	while (load_acquire(desc->abandoned))
		fiber_sleep_wait(ABANDONED_RECHECK_US);
	bdev_deactivate_wait(desc);

	struct bdev *bdev = desc_lock_bdev_wait(desc);

	cache_leave(desc);
	list_remove(&desc->link);
	condition_broadcast(&bdev->closed);
	bdev_waiters_wake();
	settle_wait(bdev);
	ref_unlock(&bdev->ref);
	bdev_release(bdev);
	free((char *)desc->options.user);
	free(desc);
}

static struct bdev_desc *take_pending(struct bdev *bdev, enum bdev_event event)
{
	struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link) {
		if (desc->pending_events & BIT(event) && !desc->closing) {
			desc->pending_events &= ~BIT(event);
			return desc;
		}
	}
	return NULL;
}

struct notice {
	struct bdev *bdev;
	enum bdev_event event;
	unsigned messengers;
	struct condition delivered;
};

/* Any descriptor may close during a call, so the list is searched afresh after each. */
static void deliver_wait(void *arg)
{
	struct notice *notice = arg;
	struct bdev_desc *desc;

	while ((desc = take_pending(notice->bdev, notice->event)))
		if (desc->options.event_wait)
			desc->options.event_wait(desc, notice->event, desc->options.arg);
	notice->messengers--;
	condition_broadcast(&notice->delivered);
}

/* With a fiber for each user, this one included, a user that is stuck keeps it from no other. */
void descs_deliver_wait(struct bdev *bdev, enum bdev_event event)
{
	struct notice notice = {.bdev = bdev, .event = event, .messengers = 1};
	struct bdev_desc *desc;
	unsigned count = 0;

	list_for_each(desc, &bdev->descs, link) {
		if (desc->pending_events & BIT(event) && count++ &&
		    fiber_spawn(deliver_wait, &notice) == 0)
			notice.messengers++;
	}
	deliver_wait(&notice);
	while (notice.messengers)
		condition_wait(&notice.delivered, WAIT_FOREVER);
}

void descs_notify_wait(struct bdev *bdev, enum bdev_event event)
{
	struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		desc->pending_events |= BIT(event);
	descs_deliver_wait(bdev, event);
}

int bdev_activate_wait(struct bdev_desc *desc, struct error *err)
{
	struct bdev *bdev = desc_lock_bdev_wait(desc);
	int rc = 0;

	if (!bdev->activations && bdev->ops->activate_wait)
		rc = bdev->ops->activate_wait(bdev, err);
	if (!rc && !desc->active) {
		desc->active = true;
		bdev->activations++;
		unflushed_activate_wait(desc);
		if (desc->options.is_export && !take_over_is_arriving())
			cache_inherit_untold_loss(bdev);
		if (access_writes(desc->options.access) && !desc_heeds_shape(desc))
			shape_end_wait(bdev);
	}
	ref_unlock(&bdev->ref);
	return rc;
}

void bdev_deactivate_wait(struct bdev_desc *desc)
{
	desc->deactivating = true;
	if (desc->options.is_export)
		stop_tell_deserted(desc->bdev);

	struct bdev *bdev = desc_lock_bdev_wait(desc);

	if (desc->active && !--bdev->activations && bdev->ops->deactivate_wait)
		bdev->ops->deactivate_wait(bdev);
	if (desc->active && desc->options.is_export && !take_over_is_arriving())
		cache_settle_mark(bdev);
	desc->active = desc->deactivating = false;
	ref_unlock(&bdev->ref);
}

/* About extents or, with `since`, about changes. */
static int query_wait(struct bdev *bdev, struct bdev *since, uint64_t offset, uint64_t *length)
{
	uint64_t size = bdev_shape(bdev).size;

	if (offset >= size)
		return -ERANGE;
	*length = MIN(*length, size - offset);
	bdev_hold(bdev);
	bdev->queries++;

	int rc = since			  ? bdev->ops->changed_wait(bdev, since, offset, length)
		 : bdev->ops->extent_wait ? bdev->ops->extent_wait(bdev, offset, length)
					  : 1;

	bdev->queries--;
	condition_broadcast(&bdev->queries_ended);
	bdev_release(bdev);
	return rc;
}

int bdev_extent_wait(struct bdev_desc *desc, uint64_t offset, uint64_t *length)
{
	return query_wait(desc->bdev, NULL, offset, length);
}

int bdev_changed_wait(struct bdev_desc *desc, struct bdev *since, uint64_t offset, uint64_t *length)
{
	if (!since->ops->changed_wait || since->ops != desc->bdev->ops)
		return -EXDEV;
	bdev_hold(since);

	int rc = query_wait(desc->bdev, since, offset, length);

	bdev_release(since);
	return rc;
}

struct bdev *bdev_pause_user_wait(struct bdev_desc *desc)
{
	struct bdev *bdev = desc_lock_bdev_wait(desc);

	channels_pause_wait(bdev);
	return bdev;
}

void bdev_drain_wait(struct bdev_desc *desc, struct reactor *reactor, struct gate *gate)
{
	desc->drains++;
	count_drains(desc->bdev, 1);
	gate_drain_wait(reactor, gate);
	desc->drains--;
	count_drains(desc->bdev, -1);
}

void desc_move(struct bdev_desc *desc, struct bdev *new)
{
	struct bdev *old = desc->bdev;

	list_remove(&desc->link);
	list_append(&new->descs, &desc->link);
	store_release(desc->bdev, new);
	desc->pending_events |= BIT(BDEV_EVENT_REPLACE);
	old->activations -= desc->active;
	new->activations += desc->active;
	count_drains(old, -(int)desc->drains);
	count_drains(new, (int)desc->drains);
	if (claims(desc->options.access)) {
		find_claim(old);
		new->claim = desc;
	}
	bdev_hold(new);
	bdev_release(old);
}

void descs_exchange_rights(struct bdev_desc *one, struct bdev_desc *other)
{
	enum bdev_access access = one->options.access;

	one->options.access = other->options.access;
	other->options.access = access;
	find_claim(one->bdev);
	find_claim(other->bdev);
}

uint32_t bdev_signature_bytes(const struct bdev *bdev)
{
	const struct bdev_desc *desc;
	uint32_t bytes = 0;

	list_for_each(desc, &bdev->descs, link)
		bytes = MAX(bytes, desc->options.signature_bytes);
	return bytes;
}

bool bdev_cache_id(const struct bdev *bdev, uuid_t id)
{
	return bdev->ops->cache_id && bdev->ops->cache_id(bdev, id);
}

struct fiber_io {
	struct bdev_io io;
	struct message start;
	struct bdev_desc *desc;
	const struct bdev_io *parent;
	struct completion finished;
	int status;
};

static void fiber_io_start(struct message *start)
{
	struct fiber_io *call = container_of(start, struct fiber_io, start);

	if (call->parent)
		bdev_submit_for(bdev_channel(call->desc), &call->io, call->parent);
	else
		bdev_submit(bdev_channel(call->desc), &call->io);
}

static void fiber_io_done(struct bdev_io *io, int status)
{
	struct fiber_io *call = container_of(io, struct fiber_io, io);

	if (io->op == BDEV_FLUSH)
		status = bdev_flushed(call->desc, io, status);
	call->status = bdev_io_awaits_space(io, status) ? -EAGAIN : status;
	completion_signal(&call->finished);
}

int bdev_io_for_wait(const struct bdev_io *parent, struct bdev_desc *desc, enum bdev_op op,
		     unsigned flags, void *buffer, uint64_t offset, uint64_t length)
{
	struct iovec iov = {buffer, length};
	struct fiber_io call = {
		.io = {.op = op,
		       .flags = flags,
		       .offset = offset,
		       .length = length,
		       .iov = &iov,
		       .iov_count = has_data(op),
		       .done = fiber_io_done},
		.start.deliver = fiber_io_start,
		.desc = desc,
		.parent = parent,
	};

	if (take_over_is_arriving()) {
		int rc = io_by_predecessor_wait(desc->bdev, &call.io);

		if (rc != -EALREADY)
			return rc;
	}
	reactor_post(reactor_at(0), &call.start);
	completion_wait(&call.finished);
	return call.status;
}

int bdev_io_wait(struct bdev_desc *desc, enum bdev_op op, unsigned flags, void *buffer,
		 uint64_t offset, uint64_t length)
{
	/* The daemon's own flushes end a stop, a removal or a snapshot, which no limit holds up. */
	if (op == BDEV_FLUSH)
		flags |= BDEV_IO_SEQUEL;
	return bdev_io_for_wait(NULL, desc, op, flags, buffer, offset, length);
}
