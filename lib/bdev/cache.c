/*
 * A lost cache: telling a bdev's users, and keeping flushes from vouching for what has gone.
 *
 * The judgement is made as a request completes, so it also meets one that was on its way to the
 * device at the time, or that the device had and is sent again. It is made for the bdev that the
 * user submitted to, so of many guests on one drive each hears of the loss for itself; and again
 * for each export's descriptor, since guests can share a bdev too.
 *
 * A guest outlives the daemon, so a loss is also marked on the host, before any flush is answered.
 * The mark stays until the guest's queues have stopped: only then is it sure to have the answer.
 */
#include "internal.h"

#include <inttypes.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/take_over.h>
#include <string.h>

#define UNTIL_TOLD UINT64_MAX

/* In a stop, a guest's disk may be gone by the time that the device under it is flushed. */
struct parted_guest {
	uuid_t mark;
	struct parted_guest *next;
};

static const unsigned char *mark_id(const struct bdev *bdev)
{
	const struct bdev_identity *identity = &bdev->identity;

	return uuid_is_null(identity->origin) ? identity->uuid : identity->origin;
}

static char *mark_name(const uuid_t id)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(id, text);
	return string_printf("cache-lost-%s", text);
}

void cache_leave_mark(const struct bdev *bdev, const uuid_t id)
{
	AUTO_FREE char *name = mark_name(id);

	if (host_mark_is_set(name, 0))
		return;
	host_mark_set(name);
	if (host_mark_is_set(name, 0))
		log_notice("bdev %s: " HOST_MARK_PREFIX "%s tells the next daemon of lost writes",
			   bdev->name, name);
	else
		log_error("bdev %s: cannot make " HOST_MARK_PREFIX
			  "%s, so only this daemon can tell a guest of lost writes",
			  bdev->name, name);
}

static void set_mark(struct bdev *bdev)
{
	uuid_copy(bdev->loss_mark, mark_id(bdev));
	cache_leave_mark(bdev, bdev->loss_mark);
}

static void clear_mark(struct bdev *bdev)
{
	if (uuid_is_null(bdev->loss_mark))
		return;

	AUTO_FREE char *name = mark_name(bdev->loss_mark);
	int rc = host_mark_clear(name);

	if (rc && rc != -ENOENT)
		log_warning("bdev %s: cannot remove " HOST_MARK_PREFIX
			    "%s: %s; until it is gone, a flush fails at each start of the guest",
			    bdev->name, name, strerror(-rc));
	uuid_clear(bdev->loss_mark);
}

static bool is_writing_guest(const struct bdev_desc *desc)
{
	return desc->options.is_export && access_writes(desc->options.access);
}

static unsigned count_writing_guests(const struct bdev *bdev)
{
	const struct bdev_desc *desc;
	unsigned count = 0;

	list_for_each(desc, &bdev->descs, link)
		count += is_writing_guest(desc);
	return count;
}

static void tell_guests(struct bdev *bdev)
{
	struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (is_writing_guest(desc))
			store_once(desc->flushes_fail_until_ticks, UNTIL_TOLD);
}

static bool is_untold(const struct bdev_desc *desc)
{
	return load_once(desc->flushes_fail_until_ticks) == UNTIL_TOLD;
}

static bool has_untold_loss(const struct bdev *bdev)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (is_untold(desc))
			return true;
	return load_once(bdev->flushes_fail_until_ticks) == UNTIL_TOLD;
}

void bdev_tell_parted_guests(const struct bdev *bdev)
{
	for (const struct parted_guest *guest = bdev->parted_guests; guest; guest = guest->next)
		cache_leave_mark(bdev, guest->mark);
}

void bdev_pass_cache_loss(struct bdev *bdev)
{
	struct bdev_desc *desc;

	ASSERT_CONTROL_THREAD();
	take_over_changed(TAKE_OVER_REQUESTS, "a disk's cache was lost");
	if (count_writing_guests(bdev))
		set_mark(bdev);
	tell_guests(bdev);
	bdev_tell_parted_guests(bdev);
	store_once(bdev->cache_lost_ticks, env_ticks());
	list_for_each(desc, &bdev->descs, link) {
		if (desc->options.cache_lost && !desc->closing)
			desc->options.cache_lost(desc, desc->options.arg);
		else if (access_writes(desc->options.access))
			store_once(bdev->flushes_fail_until_ticks, UNTIL_TOLD);
	}
}

/* Of several guests on one bdev, it is not known whose flush has failed. */
void bdev_tell_unaware_users(const struct bdev *bdev, uint64_t since_ticks)
{
	for (struct bdev *top = bdev_next(NULL); top; top = bdev_next(top))
		if (bdev_stands_on(top, bdev) &&
		    ((top != bdev && load_once(top->flush_failed_ticks) < since_ticks) ||
		     count_writing_guests(top) > 1))
			bdev_pass_cache_loss(top);
}

void bdev_cache_lost(struct bdev *bdev, uint64_t unflushed, const char *why)
{
	ASSERT_CONTROL_THREAD();
	if (!unflushed)
		return;
	log_error("bdev %s may have lost %" PRIu64 " unflushed write%s: %s. Each user's next flush "
		  "fails; check the file systems on it",
		  bdev->name, unflushed, unflushed == 1 ? "" : "s", why);
	bdev_pass_cache_loss(bdev);
}

int cache_own_flush_wait(struct bdev_desc *desc)
{
	int rc = bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0);

	if (rc == -ENOTRECOVERABLE)
		bdev_pass_cache_loss(desc->bdev);
	return rc;
}

int bdev_last_flush_wait(struct bdev *bdev, uint64_t unflushed, struct error *err)
{
	struct bdev_desc *desc = list_first(&bdev->descs, struct bdev_desc, link);
	int rc = unflushed ? cache_own_flush_wait(desc) : 0;

	if (rc == -ENOTCONN) {
		log_warning("bdev %s: its device is away with %" PRIu64
			    " unflushed write%s, which only this daemon can look for",
			    bdev->name, unflushed, unflushed == 1 ? "" : "s");
		return 0;
	}
	if (!rc || rc == -ENOTRECOVERABLE)
		return 0;
	bdev_cache_lost(bdev, unflushed, "its device did not flush them");
	return error_set(err, rc, "bdev %s could not be flushed", bdev->name);
}

/* Flushes that were under way beside the first to fail vouch for the same writes, and fail too. */
static bool flush_is_void(uint64_t *fails_until_ticks, const struct bdev_io *io)
{
	uint64_t untold = UNTIL_TOLD;

	if (io->submitted_ticks > load_once(*fails_until_ticks))
		return false;
	__atomic_compare_exchange_n(fails_until_ticks, &untold, reactor_now(), false,
				    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
	return true;
}

int bdev_flushed(struct bdev_desc *desc, const struct bdev_io *flush, int status)
{
	if (status && status != -ENOTRECOVERABLE)
		return status;
	return flush_is_void(&desc->flushes_fail_until_ticks, flush) ? -ENOTRECOVERABLE : status;
}

void bdev_writer_init(struct bdev_writer *writer, const struct bdev_desc *desc)
{
	uint64_t until_ticks = load_once(desc->flushes_fail_until_ticks);

	*writer = (struct bdev_writer){.heard_ticks = until_ticks == UNTIL_TOLD ? 0 : until_ticks};
}

/* The time at which the first writer was told stands for that loss. */
int bdev_writer_flushed(struct bdev_writer *writer, struct bdev_desc *desc,
			const struct bdev_io *flush, int status)
{
	status = bdev_flushed(desc, flush, status);
	if (status && status != -ENOTRECOVERABLE)
		return status;

	uint64_t until_ticks = load_once(desc->flushes_fail_until_ticks);

	if (until_ticks <= load_acquire(writer->heard_ticks))
		return flush_is_void(&writer->fails_until_ticks, flush) ? -ENOTRECOVERABLE : status;
	store_once(writer->fails_until_ticks, reactor_now());
	if (until_ticks != UNTIL_TOLD)
		store_release(writer->heard_ticks, until_ticks);
	return -ENOTRECOVERABLE;
}

void bdev_writer_was_away(struct bdev_writer *writer, uint64_t since_ticks)
{
	store_once(writer->heard_ticks, MIN(load_once(writer->heard_ticks), since_ticks));
}

void bdev_writer_missed_answer(struct bdev_writer *writer)
{
	if (load_once(writer->fails_until_ticks))
		store_release(writer->heard_ticks, 0);
}

bool bdev_writer_catch_up(struct bdev_writer *writer, const struct bdev_desc *desc)
{
	uint64_t until_ticks = load_once(desc->flushes_fail_until_ticks);

	if (until_ticks == UNTIL_TOLD || until_ticks <= load_once(writer->heard_ticks))
		return false;
	store_once(writer->heard_ticks, until_ticks);
	return true;
}

void bdev_writer_leave(struct bdev_writer *writer, const struct bdev_desc *desc)
{
	if (bdev_writer_catch_up(writer, desc))
		bdev_pass_cache_loss(bdev_of(desc));
}

/* Ticks are the machine's, so they mean the same to a successor. */
static const struct take_over_field writer_fields[] = {
	TAKE_OVER_FIELD("heard_ticks", struct bdev_writer, heard_ticks),
	TAKE_OVER_FIELD("fails_until_ticks", struct bdev_writer, fails_until_ticks),
	{0},
};

json_t *bdev_writer_save(const struct bdev_writer *writer)
{
	return writer->heard_ticks || writer->fails_until_ticks
		       ? take_over_save_fields(writer_fields, writer, json_object())
		       : NULL;
}

void bdev_writer_adopt(struct bdev_writer *writer, const json_t *state)
{
	*writer = (struct bdev_writer){0};
	take_over_adopt_fields(writer_fields, writer, state);
}

/* The loss may have come between the change and the flush that stands in for its FUA. */
static bool fua_is_void(const struct bdev *device, const struct bdev_io *io)
{
	return io->submitted_ticks <= load_once(device->cache_lost_ticks) &&
	       !(io->op == BDEV_WRITE && device->native_fua);
}

int cache_vouch(const struct bdev_io *io)
{
	if (!io->depth)
		return 0;
	if (io->op == BDEV_FLUSH)
		return flush_is_void(&io->path[0]->bdev->flushes_fail_until_ticks, io)
			       ? -ENOTRECOVERABLE
			       : 0;
	return fua_is_void(io->path[io->depth - 1]->bdev, io) ? -ENOTRECOVERABLE : 0;
}

void cache_hand_over(struct bdev *old, struct bdev *new)
{
	uint64_t until_ticks = load_once(old->flushes_fail_until_ticks);

	if (until_ticks > load_once(new->flushes_fail_until_ticks))
		store_once(new->flushes_fail_until_ticks, until_ticks);
	store_once(old->flushes_fail_until_ticks, 0);
	clear_mark(old);
	if (has_untold_loss(new) && count_writing_guests(new))
		set_mark(new);
	cache_list_guests();
}

void cache_list_guests(void)
{
	for (const struct bdev *bdev = NULL; (bdev = registry_next(bdev));)
		if (bdev->activations && count_writing_guests(bdev))
			unflushed_list_guest(bdev, mark_id(bdev), true);
}

void cache_inherit_untold_loss(struct bdev *bdev)
{
	AUTO_FREE char *name = mark_name(mark_id(bdev));

	unflushed_list_guest(bdev, mark_id(bdev), true);
	if (!uuid_is_null(bdev->loss_mark) || !host_mark_is_set(name, 0))
		return;
	log_warning(
		"bdev %s has lost writes, and its guest may not have been told; its next flush fails",
		bdev->name);
	store_once(bdev->flushes_fail_until_ticks, UNTIL_TOLD);
	tell_guests(bdev);
	uuid_copy(bdev->loss_mark, mark_id(bdev));
}

/* While there is a mark, the newcomer may be the guest that it was left for. */
void cache_join(struct bdev_desc *desc)
{
	const struct bdev *bdev = desc->bdev;

	if (is_writing_guest(desc) && (has_untold_loss(bdev) || !uuid_is_null(bdev->loss_mark)))
		store_once(desc->flushes_fail_until_ticks, UNTIL_TOLD);
}

void cache_leave(const struct bdev_desc *desc)
{
	if (is_untold(desc))
		store_once(desc->bdev->flushes_fail_until_ticks, UNTIL_TOLD);
	if (is_writing_guest(desc) && count_writing_guests(desc->bdev) == 1 && !bdev_is_stopping())
		unflushed_list_guest(desc->bdev, mark_id(desc->bdev), false);
}

static void add_parted_guest(const struct bdev *bdev, const uuid_t mark)
{
	for_each_base(base, bdev) {
		struct parted_guest *guest = zalloc(sizeof(*guest));

		uuid_copy(guest->mark, mark);
		guest->next = base->bdev->parted_guests;
		base->bdev->parted_guests = guest;
		add_parted_guest(base->bdev, mark);
	}
}

void cache_forget_guests(struct bdev *bdev)
{
	for (struct parted_guest *guest; (guest = bdev->parted_guests); free(guest))
		bdev->parted_guests = guest->next;
}

void cache_settle_mark(struct bdev *bdev)
{
	if (bdev_is_stopping())
		add_parted_guest(bdev, mark_id(bdev));
	if (has_untold_loss(bdev))
		set_mark(bdev);
	else
		clear_mark(bdev);
}
