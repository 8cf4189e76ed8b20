/* Exports: opening a disk for a guest, and following it as it grows, moves, goes and returns. */
#include "internal.h"
#include "settings.h"

#include <penstock/bdev_export.h>
#include <penstock/guard.h>
#include <penstock/log.h>
#include <penstock/rpc.h>
#include <string.h>

#define PART_KIND "the disk of"

static struct list exports = LIST_INIT(exports);

static void release(struct bdev_export *export)
{
	if (!ref_release(&export->ref))
		return;
	bdev_waiter_destroy(&export->waiter);
	free((char *)export->options.user);
	free((char *)export->options.serial);
	free(export->guest_name);
	free(export);
}

/* For what begins outside the owner. The export has not been closed, so its owner is there. */
static void lock_wait(struct bdev_export *export)
{
	ref_hold(&export->ref);
	ref_lock_wait(export->options.owner);
}

static void unlock_owner(const struct bdev_export *export)
{
	if (export->options.ops->unlock)
		export->options.ops->unlock(export->options.owner);
	else
		ref_unlock(export->options.owner);
}

static void unlock(struct bdev_export *export)
{
	unlock_owner(export);
	release(export);
}

/* A guest that sends nothing while its disk is away must still learn what went with it. */
static void let_go_wait(struct bdev_export *export, struct bdev_desc *desc)
{
	if (!export->ref.going && desc->active && cache_own_flush_wait(desc))
		export->may_have_lost_writes = true;
	bdev_close_wait(desc);
}

/*
 * Returns with the owner unlocked. Nothing of the owner is used after that, so a controller can be
 * deleted beside a disk that is slow to drain.
 */
static void unplug_and_unlock_wait(struct bdev_export *export)
{
	const struct bdev_export_ops *ops = export->options.ops;
	struct bdev_desc *desc = export->desc;
	void *remains = ops->unplug_wait(export);

	export->desc = NULL;
	if (!remains)
		let_go_wait(export, desc);
	unlock_owner(export);
	if (remains) {
		ops->drain_wait(remains);
		let_go_wait(export, desc);
	}
}

static void lose_disk_wait(struct bdev_export *export, const struct bdev_desc *desc)
{
	lock_wait(export);
	if (export->desc != desc || !bdev_of(desc)->ref.going) {
		unlock(export);
		return;
	}
	log_notice("%s: bdev %s is going; it is served again if it comes back",
		   export->options.user, export->waiter.name);
	export->waiter.gone = true;
	bdev_waiter_start(&export->waiter);
	config_changed(export->options.config);
	unplug_and_unlock_wait(export);
	release(export);
}

static void event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct bdev_export *export = arg;

	if (export->ref.going)
		return;
	if (event == BDEV_EVENT_REMOVE) {
		lose_disk_wait(export, desc);
	} else if (export->desc == desc && event == BDEV_EVENT_RESIZE) {
		export->options.ops->resized_wait(export);
	}
}

static void follow_replacement(struct bdev_desc *desc, void *arg)
{
	struct bdev_export *export = arg;

	if (export->ref.going || export->desc != desc)
		return;
	bdev_waiter_served(&export->waiter, bdev_of(desc));
	config_changed(export->options.config);
}

/* What kept the predecessor from its disk can be judged only once the guest has passed over. */
static int check_predecessor(const struct bdev_export *export, struct error *err)
{
	const json_t *state = take_over_inherited(PART_KIND, export->options.user);

	if (json_is_false(json_object_get(state, "has_disk")))
		return error_set(err, -EBUSY,
				 "the daemon that is being taken over could not either");
	return 0;
}

static int plug_wait(struct bdev_export *export, struct bdev *bdev, struct error *err)
{
	const struct bdev_export_options *options = &export->options;
	bool writable = !options->read_only && !bdev_shape(bdev).read_only,
	     is_first = !export->guest_name;
	struct bdev_open_options open = {
		.access = options->exclusive ? writable ? BDEV_ACCESS_CLAIM : BDEV_ACCESS_CLAIM_READ
			  : writable	     ? BDEV_ACCESS_WRITE
					     : BDEV_ACCESS_READ,
		.user = options->user,
		.is_export = true,
		.event_wait = event_wait,
		.replaced = follow_replacement,
		.arg = export,
	};
	struct bdev_desc *desc;
	int rc = check_predecessor(export, err) ?: bdev_open_wait(bdev, &open, &desc, err);

	if (rc)
		return rc;
	if (writable && !export->has_returned)
		rc = guard_new_writer(desc, err);
	if (!rc && options->active && writable)
		rc = bdev_activate_wait(desc, err);
	if (!rc && export->may_have_lost_writes)
		bdev_pass_cache_loss(bdev_of(desc));
	if (!rc) {
		export->desc = desc;
		export->writable = writable;
		export->guest_name = export->guest_name ?: string_copy(bdev_of(desc)->name);
		rc = options->ops->plug_wait(export, err);
	}
	if (!rc) {
		export->may_have_lost_writes = false;
		bdev_waiter_served(&export->waiter, bdev_of(desc));
		config_changed(options->config);
		return 0;
	}
	export->desc = NULL;
	if (is_first) {
		free(export->guest_name);
		export->guest_name = NULL;
	}
	bdev_close_wait(desc);
	return rc;
}

static void plug_or_block_wait(struct bdev_export *export, struct bdev *bdev)
{
	struct error err;

	if (plug_wait(export, bdev, &err)) {
		error_prefix(&err, "%s cannot serve its disk", export->options.user);
		bdev_waiter_blocked(&export->waiter, &err);
	}
}

static void take_wait(struct bdev_waiter *waiter, struct bdev *bdev)
{
	struct bdev_export *export = container_of(waiter, struct bdev_export, waiter);

	lock_wait(export);
	if (bdev_waiter_is_waiting(waiter)) {
		export->has_returned = true;
		plug_or_block_wait(export, bdev);
		if (export->desc)
			log_notice("%s: serving bdev %s", export->options.user, waiter->name);
	}
	unlock(export);
}

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("has_returned", struct bdev_export, has_returned),
	TAKE_OVER_FIELD("may_have_lost_writes", struct bdev_export, may_have_lost_writes),
	TAKE_OVER_FIELD("saw_disk_go", struct bdev_export, waiter.gone),
	{0},
};

static struct bdev_export *export_at(struct take_over_part *part)
{
	return container_of(part, struct bdev_export, take_over);
}

static int save_object(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)err;
	take_over_save_fields(fields, export_at(part), state);
	json_object_set_new(state, "has_disk", json_boolean(export_at(part)->desc));
	json_object_set_new(state, "writable", json_boolean(export_at(part)->writable));
	return 0;
}

static int adopt_object_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct bdev_export *export = export_at(part);

	take_over_adopt_fields(fields, export, state);
	if (export->desc && export->writable != json_is_true(json_object_get(state, "writable")))
		return error_set(err, -EINVAL, "only one of the two daemons could write to it");
	if (export->desc || !json_is_true(json_object_get(state, "has_disk")))
		return 0;

	AUTO_FREE char *why = bdev_waiter_explain(&export->waiter);

	return error_set(err, -ENODEV, "%s", why);
}

static int save_loss(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct bdev_desc *desc = export_at(part)->desc;

	(void)err;
	if (desc && desc->flushes_fail_until_ticks)
		json_object_set_new(state, "flushes_fail_until_ticks",
				    json_integer((json_int_t)desc->flushes_fail_until_ticks));
	return 0;
}

static int adopt_loss_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct bdev_desc *desc = export_at(part)->desc;

	(void)err;
	if (desc && state)
		store_once(desc->flushes_fail_until_ticks,
			   json_integer_value(json_object_get(state, "flushes_fail_until_ticks")));
	return 0;
}

static const struct take_over_ops take_over_ops = {
	.kind = PART_KIND,
	.rank = TAKE_OVER_JOB,
	.objects = {.save = save_object, .adopt_wait = adopt_object_wait},
	.requests = {.save = save_loss, .adopt_wait = adopt_loss_wait},
};

static void retire(struct bdev_export *export)
{
	take_over_remove(&export->take_over);
	ref_retire(&export->ref);
	list_remove(&export->link);
	bdev_waiter_stop(&export->waiter);
	config_changed(export->options.config);
	if (!export->desc)
		settings_export_closed(&export->waiter.identity);
	else if (export->writable) /* what the guest wrote is still there at the next start */
		bdev_skip_examine(bdev_of(export->desc), true);
}

int bdev_export_open_wait(const struct bdev_export_options *options, struct bdev_export **opened,
			  struct error *err)
{
	struct bdev_export *export = zalloc(sizeof(*export)), *replaced = *opened;
	const char *guest_name = json_string_value(json_object_get(options->identity, "name"));

	export->options = *options;
	export->options.user = string_copy(options->user);
	export->options.serial = options->serial ? string_copy(options->serial) : NULL;
	export->options.bdev_name = NULL;
	export->options.identity = NULL;
	export->waiter = (struct bdev_waiter){.rank = BDEV_RANK_EXPORT,
					      .take_wait = take_wait,
					      .writes_for_guest = !options->read_only};
	ref_hold(&export->ref);
	list_append(&exports, &export->link);
	take_over_add(&export->take_over, &take_over_ops, options->user);

	int rc = bdev_waiter_init(&export->waiter, options->bdev_name, options->identity, err);
	struct bdev *bdev = rc ? NULL : bdev_waiter_find(&export->waiter);

	if (!rc && !uuid_is_null(export->waiter.identity.uuid))
		export->guest_name = string_copy(guest_name ?: options->bdev_name);
	*opened = export;
	if (!rc && !options->identity)
		rc = bdev_get(options->bdev_name, err) ? plug_wait(export, bdev, err) : -ENODEV;
	else if (bdev)
		plug_or_block_wait(export, bdev);
	else if (!rc)
		bdev_waiter_start(&export->waiter);

	struct bdev_export *unwanted = rc ? export : replaced;

	*opened = rc ? replaced : export;
	config_changed(options->config);
	if (unwanted) {
		assert(!unwanted->desc);
		retire(unwanted);
		release(unwanted);
	}
	return rc;
}

int bdev_export_guard_close(const struct bdev_export *export, struct error *err)
{
	if (!export || !export->desc || !export->options.active)
		return 0;
	return guard_check(err, "%s, which serves %s to a running guest, would lose that disk",
			   export->options.user, guard_name_of(bdev_of(export->desc)));
}

void bdev_export_close_and_unlock_wait(struct bdev_export *export)
{
	retire(export);
	if (export->desc)
		unplug_and_unlock_wait(export);
	else
		unlock_owner(export);
	release(export);
}

const struct bdev_export *bdev_export_next(const struct bdev_export *previous)
{
	struct list *node = previous ? previous->link.next : exports.next;

	ASSERT_CONTROL_THREAD();
	return node == &exports ? NULL : container_of(node, struct bdev_export, link);
}

int bdev_export_activate_wait(struct bdev_export *export, struct error *err)
{
	int rc = export->desc && export->writable ? bdev_activate_wait(export->desc, err) : 0;

	export->options.active = !rc;
	return rc;
}

void bdev_export_deactivate_wait(struct bdev_export *export)
{
	export->options.active = false;
	if (export->desc)
		bdev_deactivate_wait(export->desc);
}

bool bdev_export_takes_back(struct bdev_export *export, const char *bdev_name, const char *serial)
{
	if (!export->has_returned || !export->desc ||
	    bdev_of(export->desc) != bdev_find(bdev_name) ||
	    (serial && strcmp(serial, bdev_export_serial(export))))
		return false;
	export->has_returned = false;
	return true;
}

void bdev_export_save(const struct bdev_export *export, json_t *calls, const char *method,
		      json_t *params)
{
	AUTO_FREE char *why = export->desc ? NULL : bdev_waiter_explain(&export->waiter);
	json_t *identity = bdev_waiter_json(&export->waiter);

	if (export->guest_name && strcmp(export->guest_name, export->waiter.name))
		json_object_set_new(identity, "name", json_string(export->guest_name));
	if (export->options.serial)
		json_object_set_new(params, "serial", json_string(export->options.serial));
	json_object_set_new(params, CONFIG_IDENTITY, identity);
	config_waiting_call(calls, method, params, why);
}

void bdev_export_describe_missing(const struct bdev_export *export, const char *key, json_t *list)
{
	if (export->desc)
		return;

	AUTO_FREE char *why = bdev_waiter_explain(&export->waiter);
	json_t *missing =
		json_pack("{ss so}", "bdev_name", export->waiter.name, "error", rpc_json_text(why));

	if (key)
		json_object_set_new(missing, key, json_integer(export->options.number));
	json_array_append_new(list, missing);
}
