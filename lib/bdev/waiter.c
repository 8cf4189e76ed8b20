/*
 * Whatever waits for a disk, and the offers that it gets.
 *
 * A new bdev is offered before its registration returns. A waiter that cannot have its disk then is
 * *blocked*: a fiber offers the disk again when something may have changed, and now and then. It
 * goes on without an offer that takes long, so one that hangs holds up only the waiters of its
 * disk.
 */
#include "internal.h"

#include <ctype.h>
#include <penstock/log.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>
#include <string.h>

#define OFFER_PERIOD_US 2000000
#define SETTLE_US 200000

static struct list waiters[BDEV_RANK_COUNT] = {
	LIST_INIT(waiters[0]),
	LIST_INIT(waiters[1]),
	LIST_INIT(waiters[2]),
	LIST_INIT(waiters[3]),
};

static struct {
	struct list waiters; /* by offer_link */
	struct list retries; /* that are under way */
	bool has_fiber, is_due;
	struct condition due, offered, retried;
} blocked = {.waiters = LIST_INIT(blocked.waiters), .retries = LIST_INIT(blocked.retries)};

/* An offer to a blocked waiter, in a fiber of its own. */
struct retry {
	struct list waiter; /* by offer_link, until the offer begins or the waiter is stopped */
	struct bdev *disk;  /* held */
	struct list link;
};

/* Identities. */

bool bdev_name_is_part(const char *name, const char *stem, char letter, unsigned long *number)
{
	size_t length = strlen(stem);
	char *end;

	if (strncmp(name, stem, length) || name[length] != letter ||
	    !isdigit((unsigned char)name[length + 1]))
		return false;
	*number = strtoul(name + length + 1, &end, 10);
	return !*end;
}

void bdev_set_origin(struct bdev *bdev, const void *place, size_t size)
{
	UUID_DEFINE(origins, 0x3d, 0x8a, 0x61, 0xf2, 0x57, 0x0c, 0x4b, 0x9e, 0xa4, 0x13, 0x6e, 0xd0,
		    0x29, 0xbf, 0x85, 0x74);

	uuid_generate_sha1(bdev->identity.origin, origins, place, size);
}

static bool has_name(const struct bdev *bdev, const char *wanted)
{
	const char *name = bdev->name;

	for (unsigned i = 0; name; name = bdev_alias_at(bdev, i++))
		if (!strcmp(name, wanted))
			return true;
	return false;
}

static bool has_uuid(const struct bdev_waiter *waiter, const struct bdev_identity *identity)
{
	return !memcmp(waiter->identity.uuid, identity->uuid, sizeof(uuid_t));
}

static bool has_origin(const struct bdev_waiter *waiter, const struct bdev_identity *identity)
{
	return !memcmp(waiter->identity.origin, identity->origin, sizeof(uuid_t)) &&
	       !uuid_is_null(identity->origin);
}

static bool goes_by_name(const struct bdev_waiter *waiter)
{
	static const uuid_t none;

	return waiter->by_name || !memcmp(waiter->identity.uuid, none, sizeof(none));
}

/* Two bdevs can have one origin. Under another name, only one that comes in its place will do. */
static bool is_for(const struct bdev_waiter *waiter, const struct bdev *bdev, bool is_new)
{
	if (goes_by_name(waiter))
		return has_name(bdev, waiter->name);
	return has_uuid(waiter, &bdev->identity) ||
	       (has_origin(waiter, &bdev->identity) &&
		((waiter->gone && is_new) || !strcmp(waiter->name, bdev->name)));
}

struct bdev *bdev_waiter_find(const struct bdev_waiter *waiter)
{
	struct bdev *bdev = bdev_find(waiter->name);

	if (goes_by_name(waiter) || (bdev && is_for(waiter, bdev, false)))
		return bdev;
	for (bdev = bdev_next(NULL); bdev && !has_uuid(waiter, &bdev->identity);)
		bdev = bdev_next(bdev);
	return bdev;
}

/* A waiter's life. */

struct saved_identity {
	uuid_t uuid, origin;
	const char *name;
	bool gone;
};

int bdev_waiter_init(struct bdev_waiter *waiter, const char *name, json_t *identity,
		     struct error *err)
{
	typedef struct saved_identity rpc_args;
	static const struct rpc_param members[] = {
		RPC_OPTIONAL(uuid, ""),
		RPC_OPTIONAL(origin, ""),
		RPC_OPTIONAL(name, ""),
		RPC_OPTIONAL(gone, ""),
		{0},
	};
	struct saved_identity saved = {0};

	if (identity && rpc_decode_object(CONFIG_IDENTITY, members, identity, &saved, err))
		return err->code;
	waiter->name = string_copy(name);
	waiter->gone = saved.gone;
	uuid_copy(waiter->identity.uuid, saved.uuid);
	uuid_copy(waiter->identity.origin, saved.origin);
	return 0;
}

void bdev_waiter_destroy(struct bdev_waiter *waiter)
{
	bdev_waiter_stop(waiter);
	free(waiter->name);
}

static json_t *json_unless_null(const uuid_t uuid)
{
	return uuid_is_null(uuid) ? NULL : rpc_json_uuid(uuid);
}

json_t *bdev_waiter_json(const struct bdev_waiter *waiter)
{
	return json_pack("{so* so* so*}", "uuid", json_unless_null(waiter->identity.uuid), "origin",
			 json_unless_null(waiter->identity.origin), "gone",
			 waiter->gone ? json_true() : NULL);
}

void bdev_waiter_start(struct bdev_waiter *waiter)
{
	ASSERT_CONTROL_THREAD();
	if (!bdev_waiter_is_waiting(waiter))
		list_append(&waiters[waiter->rank], &waiter->link);
}

void bdev_waiter_requeue(struct bdev_waiter *waiter)
{
	list_remove(&waiter->link);
	bdev_waiter_start(waiter);
}

static void clear_obstacle(struct bdev_waiter *waiter)
{
	free(waiter->obstacle);
	waiter->obstacle = NULL;
	waiter->is_in_progress = false;
}

void bdev_waiter_stop(struct bdev_waiter *waiter)
{
	list_remove(&waiter->link);
	list_remove(&waiter->offer_link);
	clear_obstacle(waiter);
}

void bdev_waiter_tie(struct bdev_waiter *waiter, const struct bdev *bdev)
{
	free(waiter->name);
	waiter->name = string_copy(bdev->name);
	waiter->identity = bdev->identity;
}

void bdev_waiter_served(struct bdev_waiter *waiter, const struct bdev *bdev)
{
	bdev_waiter_stop(waiter);
	bdev_waiter_tie(waiter, bdev);
	waiter->gone = false;
}

char *bdev_waiter_explain(const struct bdev_waiter *waiter)
{
	if (waiter->obstacle)
		return string_copy(waiter->obstacle);
	if (bdev_find(waiter->name))
		return string_printf(
			"it waits for the disk that was bdev %s; another has that name",
			waiter->name);
	return string_printf("No such device: it waits for bdev %s", waiter->name);
}

/* Offers. */

static void move_to(struct list *offers, struct bdev_waiter *waiter)
{
	list_remove(&waiter->offer_link);
	list_append(offers, &waiter->offer_link);
}

static void offer_each_wait(struct list *offers, struct bdev *disk)
{
	struct bdev_waiter *waiter;

	while ((waiter = list_first(offers, struct bdev_waiter, offer_link))) {
		list_remove(&waiter->offer_link);
		if (disk->ref.going || bdev_is_stopping()) {
			clear_obstacle(waiter);
			continue;
		}
		bdev_hold(disk);
		waiter->take_wait(waiter, disk);
		bdev_release(disk);
	}
}

void waiters_offer_wait(struct bdev *bdev)
{
	struct list offers = LIST_INIT(offers);
	struct bdev_waiter *waiter;

	for (enum bdev_waiter_rank rank = 0; rank < BDEV_RANK_COUNT; rank++) {
		list_for_each(waiter, &waiters[rank], link) {
			if (!is_for(waiter, bdev, true))
				continue;
			/* So that it finds this disk again, if it is blocked. */
			if (!goes_by_name(waiter))
				bdev_waiter_tie(waiter, bdev);
			move_to(&offers, waiter);
		}
	}
	offer_each_wait(&offers, bdev);
}

static bool is_being_retried(const struct bdev *disk)
{
	const struct retry *retry;

	list_for_each(retry, &blocked.retries, link)
		if (retry->disk == disk)
			return true;
	return false;
}

static void retry_wait(void *arg)
{
	AUTO_FREE struct retry *retry = arg;

	offer_each_wait(&retry->waiter, retry->disk);
	list_remove(&retry->link);
	bdev_release(retry->disk);
	condition_broadcast(&blocked.retried);
}

static void begin_retry_wait(struct bdev_waiter *waiter, struct bdev *disk)
{
	struct retry *retry = zalloc(sizeof(*retry));

	retry->disk = disk;
	bdev_hold(disk);
	list_init(&retry->waiter);
	move_to(&retry->waiter, waiter);
	list_append(&blocked.retries, &retry->link);
	if (fiber_spawn(retry_wait, retry))
		retry_wait(retry);
	while (is_being_retried(disk) && !condition_wait(&blocked.retried, SETTLE_US))
		;
}

static void offer_again_wait(void)
{
	struct list offers = LIST_INIT(offers);
	struct bdev_waiter *waiter;

	for (enum bdev_waiter_rank rank = 0; rank < BDEV_RANK_COUNT; rank++)
		list_for_each_safe(waiter, &blocked.waiters, offer_link)
			/* NOLINTNEXTLINE: the analyser takes `offers` for a member of this list. */
			if (waiter->rank == rank)
				move_to(&offers, waiter);
	while ((waiter = list_first(&offers, struct bdev_waiter, offer_link))) {
		struct bdev *disk = bdev_waiter_find(waiter);

		if (!disk) {
			list_remove(&waiter->offer_link);
			clear_obstacle(waiter);
			condition_broadcast(&blocked.retried);
		} else if (is_being_retried(disk)) {
			move_to(&blocked.waiters, waiter);
		} else {
			begin_retry_wait(waiter, disk);
		}
	}
}

/* An offer that fails closes descriptors itself, so what happens during a round starts no other. */
static void keep_offering_wait(void *unused)
{
	const struct bdev_waiter *waiter;

	(void)unused;
	while (!list_is_empty(&blocked.waiters)) {
		if (!blocked.is_due &&
		    rpc_condition_wait(&blocked.due, OFFER_PERIOD_US) == -ECANCELED)
			break;
		blocked.is_due = true;
		offer_again_wait();
		blocked.is_due = false;
		list_for_each(waiter, &blocked.waiters, offer_link)
			blocked.is_due |= waiter->is_in_progress && /* it has come meanwhile */
					  !is_being_retried(bdev_waiter_find(waiter));
		condition_broadcast(&blocked.offered);
	}
	blocked.has_fiber = blocked.is_due = false;
	condition_broadcast(&blocked.offered);
}

static void offer_later(struct bdev_waiter *waiter)
{
	move_to(&blocked.waiters, waiter);
	blocked.has_fiber = blocked.has_fiber || !fiber_spawn(keep_offering_wait, NULL);
}

void bdev_waiter_blocked(struct bdev_waiter *waiter, const struct error *why)
{
	waiter->is_in_progress = why->code == -EINPROGRESS;
	if (!waiter->is_in_progress &&
	    (!waiter->obstacle || strcmp(waiter->obstacle, why->message)))
		log_error("%s", why->message);
	free(waiter->obstacle);
	waiter->obstacle = string_copy(why->message);
	bdev_waiter_start(waiter);
	offer_later(waiter);
	if (waiter->is_in_progress)
		bdev_waiters_wake();
}

bool bdev_waiters_are_in_progress(void)
{
	const struct bdev_waiter *waiter;

	for (enum bdev_waiter_rank rank = 0; rank < BDEV_RANK_COUNT; rank++)
		list_for_each(waiter, &waiters[rank], link)
			if (waiter->is_in_progress)
				return true;
	return false;
}

int bdev_waiters_finish_wait(void)
{
	while (bdev_waiters_are_in_progress())
		if (rpc_condition_wait(&blocked.retried, OFFER_PERIOD_US) == -ECANCELED)
			return -ECANCELED;
	return 0;
}

bool bdev_waiters_finish_for_take_over_wait(void)
{
	while (bdev_waiters_are_in_progress() && take_over_time_left_us())
		condition_wait(&blocked.retried, take_over_time_left_us());
	return !bdev_waiters_are_in_progress();
}

void bdev_waiters_wake(void)
{
	blocked.is_due = blocked.has_fiber;
	condition_broadcast(&blocked.due);
}

void waiters_settle_wait(void)
{
	if (blocked.is_due)
		condition_wait(&blocked.offered, SETTLE_US);
}

void waiters_name_added(const char *name)
{
	struct bdev_waiter *waiter;

	for (enum bdev_waiter_rank rank = 0; rank < BDEV_RANK_COUNT; rank++) {
		list_for_each(waiter, &waiters[rank], link) {
			if (goes_by_name(waiter) && !strcmp(waiter->name, name)) {
				offer_later(waiter);
				bdev_waiters_wake();
			}
		}
	}
}

/* Guests. */

static const struct bdev_waiter *export_waiting_for(const struct bdev_waiter *disk)
{
	const struct bdev_waiter *waiter;

	list_for_each(waiter, &waiters[BDEV_RANK_EXPORT], link)
		if (goes_by_name(disk) ? !strcmp(waiter->name, disk->name)
				       : has_uuid(waiter, &disk->identity))
			return waiter;
	return NULL;
}

bool waiters_have_export_for(const struct bdev_waiter *disk)
{
	return export_waiting_for(disk);
}

static bool is_given_by_uuid(const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	return config_gives_to_guest(text);
}

bool bdev_is_for_guest(const struct bdev *bdev)
{
	const struct bdev_waiter *waiter;
	const char *alias;

	if (bdev->read_only)
		return false;
	for (unsigned i = 0; (alias = bdev_alias_at(bdev, i)); i++)
		if (config_gives_to_guest(alias))
			return true;
	list_for_each(waiter, &waiters[BDEV_RANK_EXPORT], link)
		if (waiter->writes_for_guest && is_for(waiter, bdev, false))
			return true;
	return config_gives_to_guest(bdev->name) || is_given_by_uuid(bdev->identity.uuid) ||
	       is_given_by_uuid(bdev->identity.origin);
}

bool bdev_is_reserved(const struct bdev *bdev)
{
	return !bdev_shape(bdev).read_only && bdev_is_for_guest(bdev);
}

static bool has_guest(const struct bdev *bdev)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc->options.is_export)
			return true;
	return false;
}

/*
 * A disk that went while the daemon ran may have left its name to another guest's, so its waiters
 * are left alone. Limits go wherever their guest does.
 */
static bool may_take_namesake(const struct bdev_waiter *waiter, const struct bdev *namesake)
{
	if (waiter->rank == BDEV_RANK_SETTINGS)
		waiter = export_waiting_for(waiter) ?: waiter;
	if (waiter->rank == BDEV_RANK_EXPORT && (namesake->claim || has_guest(namesake)))
		return false;
	return !waiter->gone && !namesake->is_unchosen;
}

static void finish_round_wait(void)
{
	while (blocked.is_due)
		condition_wait(&blocked.offered, WAIT_FOREVER);
	while (!list_is_empty(&blocked.retries))
		condition_wait(&blocked.retried, WAIT_FOREVER);
}

/* The operator's way to replace a device that has been missing since the start. */
void waiters_retry_wait(void)
{
	struct bdev_waiter *waiter;

	for (enum bdev_waiter_rank rank = 0; rank < BDEV_RANK_COUNT; rank++) {
		list_for_each(waiter, &waiters[rank], link) {
			const struct bdev *namesake = bdev_find(waiter->name);

			if (!namesake || bdev_waiter_find(waiter) ||
			    !may_take_namesake(waiter, namesake))
				continue;
			bdev_waiter_tie(waiter, namesake);
			offer_later(waiter);
		}
	}
	/* An offer that is under way may be older than what the operator has done. */
	bdev_waiters_wake();
	finish_round_wait();
	bdev_waiters_wake();
	finish_round_wait();
}
