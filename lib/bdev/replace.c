/*
 * Pointing the users of one bdev at another.
 *
 * The descriptors that move are first pointed at parking channels, which only hold requests. That
 * tells their requests from those of the descriptors that stay, which wait in the paused bdev
 * itself. The switch is then one step on the control thread, straight after the last check.
 *
 * Opening and activating a stacked bdev takes the locks of its bases, so neither can be done with
 * both bdevs locked. A descriptor of our own on each does both beforehand, and undoes both after.
 */
#include "histogram.h"
#include "internal.h"
#include "qos.h"

#include <inttypes.h>

#define USERS_CHANGED 1 /* beside errors: there is more to prepare, and it is to be tried again */

struct replacement {
	struct bdev *old, *new;
	struct bdev_desc *old_desc, *new_desc; /* our own */
	struct bdev_replace_options options;

	/* While the old bdev is paused. */
	struct bdev_desc **parked_descs; /* NULL after the last */
	struct bdev_channel *parking[REACTOR_MAX];
	bool has_lease, lease_has_lapsed, gains_cache;
};

static bool moves(const struct replacement *r, const struct bdev_desc *desc)
{
	return desc->bdev == r->old && desc != r->old_desc && desc != r->options.from &&
	       !desc->options.stays && !stack_holds(r->new, desc);
}

#define for_each_moving(desc, r)                    \
	list_for_each(desc, &(r)->old->descs, link) \
		if (moves(r, desc))

/* What cannot work. */

static bool is_move(const struct replacement *r)
{
	return r->options.from;
}

static int check_bdevs(const struct replacement *r, struct error *err)
{
	const struct bdev *old = r->old, *new = r->new;
	struct bdev_shape shape = bdev_shape(old);

	if (old->ref.going || new->ref.going)
		return error_set(err, -ENODEV, "%s is being removed",
				 old->ref.going ? old->name : new->name);
	if (is_move(r) && new->block_size > shape.block_size)
		return error_set(
			err, -EINVAL,
			"it has blocks of %u bytes, and the disk has blocks of %u; stack a bdev on it with bdev_512e_create, and move onto that",
			new->block_size, shape.block_size);
	if (!is_move(r) && new->block_size != old->block_size)
		return error_set(err, -EINVAL, "it has blocks of %u bytes, and needs blocks of %u",
				 new->block_size, old->block_size);
	if (new->size < shape.size)
		return error_set(err, -EINVAL,
				 "it has %" PRIu64 " bytes, and needs %" PRIu64 " or more",
				 new->size, shape.size);
	if (qos_is_set(old) && qos_is_set(new))
		return error_set(err, -EEXIST, "both have rate limits; lift those of one");
	if (is_move(r) && bdev_stands_on(new, old))
		return error_set(err, -ELOOP, "it keeps its data on %s", old->name);
	if (is_move(r) && new->read_only)
		return error_set(err, -EROFS, "it is read-only");
	if (is_move(r) && bdev_is_for_guest(old))
		return error_set(
			err, -EBUSY,
			"a controller is waiting for %s, and would stay with it; see framework_retry_state",
			old->name);
	if (is_move(r) && bdev_is_for_guest(new))
		return error_set(
			err, -EBUSY,
			"a controller is waiting for %s, and would be given another guest's data; see framework_retry_state",
			new->name);
	return 0;
}

/* A descriptor that would move, and that `bdev` or anything under it forwards to. */
static const struct bdev_desc *moving_under(const struct replacement *r, const struct bdev *bdev)
{
	for_each_base(base, bdev) {
		const struct bdev_desc *found = moves(r, base) ? base : moving_under(r, base->bdev);

		if (found)
			return found;
	}
	return NULL;
}

static unsigned height_after(const struct replacement *r, const struct bdev *bdev)
{
	unsigned height = 0;

	for_each_base(base, bdev)
		height = MAX(height, height_after(r, moves(r, base) ? r->new : base->bdev) + 1);
	return height;
}

static int check_stack(const struct replacement *r, struct error *err)
{
	const struct bdev_desc *desc = moving_under(r, r->new);

	if (desc)
		return error_set(err, -ELOOP, "it would stand on itself, by way of %s",
				 desc->options.user);
	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		if (height_after(r, bdev) >= BDEV_MAX_HEIGHT)
			return error_set(err, -ELOOP, "%s would top a stack of more than %d bdevs",
					 bdev->name, BDEV_MAX_HEIGHT);
	return 0;
}

/* A filter that loses its users has nothing more to send, so its own rights are in nobody's way. */
static bool is_retiring(const struct replacement *r, const struct bdev_desc *desc)
{
	return desc == r->options.to || (r->old->ops->is_filter && stack_holds(r->old, desc));
}

static int check_rights(const struct replacement *r, const struct bdev_desc *desc,
			struct error *err)
{
	const struct bdev_desc *other;
	enum bdev_access access = desc->options.access;

	if (r->new->retention == BDEV_KEEPS_NOTHING && r->old->retention != BDEV_KEEPS_NOTHING)
		return error_set(err, -EINVAL, "it keeps nothing, so %s would lose its data",
				 desc->options.user);
	if (access_writes(access) && r->new->read_only != r->old->read_only &&
	    !(is_move(r) && desc_heeds_shape(desc)))
		return error_set(err, -EROFS,
				 "%s is read-only and %s is not, which %s would notice",
				 (r->new->read_only ? r->new : r->old)->name,
				 (r->new->read_only ? r->old : r->new)->name, desc->options.user);
	list_for_each(other, &r->new->descs, link)
		if (!is_retiring(r, other) && desc_check_beside(access, other, err))
			return -EPERM;
	if (access == BDEV_ACCESS_READ || !r->new->ops->is_filter)
		return 0;
	for_each_base(base, r->new)
		list_for_each(other, &base->bdev->descs, link)
			if (other != base && !moves(r, other) && !is_retiring(r, other) &&
			    desc_check_beside(base->options.access, other, err))
				return -EPERM;
	return 0;
}

static int check(const struct replacement *r, struct error *err)
{
	const struct bdev_desc *desc;
	int rc = check_bdevs(r, err);

	if (!rc)
		rc = check_stack(r, err);
	for_each_moving(desc, r)
		rc = rc ?: check_rights(r, desc, err);
	return rc;
}

static struct replacement *describe(struct bdev *old, struct bdev *new,
				    const struct bdev_replace_options *options)
{
	struct replacement *r = zalloc(sizeof(*r));

	r->old = old;
	r->new = new;
	if (options)
		r->options = *options;
	return r;
}

static int explain(const struct replacement *r, struct error *err)
{
	return error_prefix(err, "bdev %s cannot replace %s", r->new->name, r->old->name);
}

int bdev_check_replacement(struct bdev *old, struct bdev *new,
			   const struct bdev_replace_options *options, struct error *err)
{
	AUTO_FREE struct replacement *r = describe(old, new, options);

	return check(r, err) ? explain(r, err) : 0;
}

/* Before the pause. */

static struct bdev_desc *next_to_ask(const struct replacement *r)
{
	struct bdev_desc *desc;

	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		list_for_each(desc, &bdev->descs, link)
			if (desc->options.may_replace_wait && desc->asked_about != r->old &&
			    !desc->closing && (moves(r, desc) || moving_under(r, bdev)))
				return desc;
	return NULL;
}

static bool needs_activation(const struct replacement *r)
{
	const struct bdev_desc *desc;

	for_each_moving(desc, r)
		if (desc->active && !(r->old_desc->active && r->new_desc->active))
			return true;
	return false;
}

static int prepare_wait(struct replacement *r, struct error *err)
{
	int rc = 0;

	if (needs_activation(r))
		rc = bdev_activate_wait(r->old_desc, err) ?: bdev_activate_wait(r->new_desc, err);
	for (struct bdev_desc *desc; !rc && (desc = next_to_ask(r));) {
		if (desc->asked_about)
			return error_set(err, -EBUSY, "%s is waiting for bdev %s to be replaced",
					 desc->options.user, desc->asked_about->name);
		desc->asked_about = r->old;
		rc = desc->options.may_replace_wait(r->old, r->new, desc->options.arg, err);
	}
	return rc;
}

/* During it. */

static void park(void *arg)
{
	struct replacement *r = arg;
	unsigned index = reactor_index();

	for (struct bdev_desc **desc = r->parked_descs; *desc; desc++)
		(*desc)->channels[index] = r->parking[index];
	r->parking[index]->lease = r->old->channels[index]->lease;
	/* Nothing else holds requests where there is no pause, and whose they are is not known. */
	r->lease_has_lapsed |= r->old->channels[index]->held.first != NULL;
}

static void park_wait(struct replacement *r)
{
	struct bdev_desc *desc;
	size_t count = 0;

	for_each_moving(desc, r)
		count++;
	r->parked_descs = zalloc((count + 1) * sizeof(struct bdev_desc *));
	for_each_moving(desc, r) {
		r->parked_descs[--count] = desc;
		r->has_lease |= desc->leases;
	}
	for (unsigned i = 0; i < reactor_count(); i++) {
		r->parking[i] = zalloc_aligned(sizeof(struct bdev_channel));
		*r->parking[i] = (struct bdev_channel){.bdev = r->old, .owner = i, .paused = true};
	}
	reactors_call_wait(park, r);
}

/* The descriptors are all on one bdev: the new one, or the old one still. */
static void unpark(void *arg)
{
	const struct replacement *r = arg;
	unsigned index = reactor_index();
	struct bdev_channel *channel = NULL;

	for (struct bdev_desc **desc = r->parked_descs; *desc; desc++)
		channel = (*desc)->channels[index] = (*desc)->bdev->channels[index];
	if (!channel)
		return;
	if (r->has_lease) { /* which may have been renewed meanwhile */
		r->old->channels[index]->lease = (struct bdev_lease){0};
		channel->lease = r->parking[index]->lease;
		channel_choose_direct_ops(channel);
	}
	for (struct bdev_io *io; (io = bdev_io_list_take(&r->parking[index]->held));) {
		/* Its sender saw no cache, and so may have seen no need to ask for this. */
		if (r->gains_cache && io->op != BDEV_READ && io->op != BDEV_FLUSH)
			io->flags |= BDEV_IO_FUA;
		bdev_forward(channel, io);
	}
}

static void unpark_wait(struct replacement *r)
{
	reactors_call_wait(unpark, r);
	for (unsigned i = 0; i < reactor_count(); i++)
		free(r->parking[i]);
	free(r->parked_descs);
}

/* Users that heed no shape have the new bdev as it is, and a writer among them all of it. */
static void hand_over_move_wait(struct replacement *r)
{
	bool is_heeded = !*r->parked_descs, has_declaration = false, is_taken = false;
	bool has_owner = false;

	for (struct bdev_desc **desc = r->parked_descs; *desc; desc++) {
		is_heeded |= desc_heeds_shape(*desc);
		is_taken |= !desc_heeds_shape(*desc) && access_writes((*desc)->options.access);
		has_declaration |= (*desc)->options.is_declaration;
		has_owner |= (*desc)->options.access != BDEV_ACCESS_READ;
	}
	/* A store that was not open on the source may be an old copy, and must not open here. */
	if (!has_owner)
		bdev_skip_examine(r->new, true);
	descs_exchange_rights(r->options.from, r->options.to);
	if (is_heeded && !is_taken)
		shape_hand_over_wait(r->old, r->new, has_declaration);
}

/* A state file that had some users or settings on each side would part them for good. */
static void switch_wait(struct replacement *r)
{
	config_hold();
	if (is_move(r))
		modules_hand_over(r->old, r->new);
	r->gains_cache = !bdev_supports(r->old, BDEV_FLUSH) && bdev_supports(r->new, BDEV_FLUSH);
	for (struct bdev_desc **desc = r->parked_descs; *desc; desc++) {
		/* What a guest has written stays there, and must not pass for a volume store. */
		if ((*desc)->options.is_export && access_writes((*desc)->options.access))
			bdev_skip_examine(r->old, true);
		desc_move(*desc, r->new);
		if ((*desc)->options.replaced && !(*desc)->closing)
			(*desc)->options.replaced(*desc, (*desc)->options.arg);
	}
	stack_update_above(r->new, r->new->exclusive || !r->old->exclusive);
	cache_hand_over(r->old, r->new);
	if (is_move(r))
		hand_over_move_wait(r);
	qos_hand_over_wait(r->old, r->new);
	histogram_hand_over_wait(r->old, r->new);
	config_release();
	if (r->options.switched)
		r->options.switched(r->options.arg);
}

static int check_again(const struct replacement *r, struct error *err)
{
	if (r->lease_has_lapsed)
		return error_set(err, -EBUSY, "%s is not answering; try again once it is",
				 r->old->name);
	return check(r, err) ?: needs_activation(r) || next_to_ask(r) ? USERS_CHANGED : 0;
}

/* Locks go from the top of a stack down, and a drain may need those of the bdevs under it. */
static int pause_and_switch_wait(struct replacement *r, struct error *err)
{
	bool new_is_higher = r->new->height > r->old->height;

	if (new_is_higher)
		ref_lock_wait(&r->new->ref);
	ref_lock_wait(&r->old->ref);
	park_wait(r);
	channels_pause_wait(r->old);
	if (!new_is_higher)
		ref_lock_wait(&r->new->ref);

	int rc = check_again(r, err);

	if (!rc && r->options.drained_wait)
		rc = r->options.drained_wait(r->options.arg, err) ?: check(r, err);
	if (!rc)
		switch_wait(r);
	unpark_wait(r);
	ref_unlock(&r->new->ref);
	bdev_resume_wait(r->old);
	return rc;
}

static int replace_wait(struct replacement *r, struct error *err)
{
	const struct bdev_open_options own = {.access = BDEV_ACCESS_READ, .user = "a replacement"};
	int rc = check(r, err);

	if (!rc)
		rc = bdev_open_wait(r->old, &own, &r->old_desc, err);
	if (!rc)
		rc = bdev_open_wait(r->new, &own, &r->new_desc, err);
	if (!rc) {
		do
			rc = prepare_wait(r, err) ?: pause_and_switch_wait(r, err);
		while (rc == USERS_CHANGED);
	}
	if (r->old_desc)
		bdev_close_wait(r->old_desc);
	if (r->new_desc)
		bdev_close_wait(r->new_desc);
	return rc;
}

/* After it. */

static void tell_users_wait(const struct bdev *old, struct bdev *bdev)
{
	struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc->asked_about == old)
			desc->pending_events |= BIT(BDEV_EVENT_REPLACE);
	descs_deliver_wait(bdev, BDEV_EVENT_REPLACE);
	list_for_each(desc, &bdev->descs, link)
		if (desc->asked_about == old)
			desc->asked_about = NULL;
}

int bdev_replace_wait(struct bdev *old, struct bdev *new,
		      const struct bdev_replace_options *options, struct error *err)
{
	ASSERT_CONTROL_THREAD();
	if (old == new)
		return error_set(err, -EINVAL, "bdev %s cannot replace itself", old->name);
	if (old->in_replacement || new->in_replacement)
		return error_set(err, -EBUSY,
				 "bdev %s is part of another replacement; wait for that to end",
				 old->in_replacement ? old->name : new->name);

	AUTO_FREE struct replacement *r = describe(old, new, options);

	bdev_hold(old);
	bdev_hold(new);
	old->in_replacement = new->in_replacement = true;

	int rc = replace_wait(r, err);

	if (rc)
		explain(r, err);
	for (struct bdev *bdev = NULL; (bdev = registry_next(bdev));) {
		bdev_hold(bdev);
		tell_users_wait(old, bdev);
		bdev_release(bdev);
	}
	descs_deliver_wait(new, BDEV_EVENT_RESIZE); /* to one that moved before it had heard */
	old->in_replacement = new->in_replacement = false;
	bdev_release(old);
	bdev_release(new);
	return rc;
}
