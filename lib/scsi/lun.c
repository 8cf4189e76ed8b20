/* A LUN on the control thread: its life, task management, and what it shares with its siblings. */
#include "internal.h"

static struct list luns = LIST_INIT(luns);

/* Every LUN on the same bdev, `lun` included. */
#define for_each_sibling(sibling, lun)      \
	list_for_each(sibling, &luns, link) \
		if (bdev_of((sibling)->desc) == bdev_of((lun)->desc))

/* Ours, for version 5 UUIDs. Changing it would rename every guest's disks. */
UUID_DEFINE(identity_namespace, 0x7b, 0x1e, 0x52, 0xc4, 0x0d, 0x96, 0x4f, 0x3a, 0x9c, 0x65, 0xe8,
	    0x21, 0xb7, 0x40, 0xd3, 0x5f);

static bool is_reserved_by_other(const struct scsi_lun *lun)
{
	const struct scsi_lun *sibling;

	for_each_sibling(sibling, lun)
		if (sibling != lun && sibling->reserves)
			return true;
	return false;
}

static void set_reservation(struct scsi_lun *lun, bool reserves)
{
	struct scsi_lun *sibling;

	lun->reserves = reserves;
	for_each_sibling(sibling, lun)
		lun_set(sibling, RESERVED_BY_OTHER, is_reserved_by_other(sibling));
}

enum progress reserve(struct scsi_task *task)
{
	if (is_reserved_by_other(lun_of(task)))
		task->status = SCSI_RESERVATION_CONFLICT;
	else
		set_reservation(lun_of(task), true);
	return ENDED;
}

enum progress release(struct scsi_task *task)
{
	set_reservation(lun_of(task), false);
	return ENDED;
}

static char *serial_from(const char *name)
{
	char *serial = string_printf("%.*s", SCSI_MAX_SERIAL_SIZE, name);

	for (char *c = serial; *c; c++)
		if (*c < ' ' || *c > '~')
			*c = '_';
	return serial;
}

const char *scsi_lun_serial(const struct scsi_lun *lun)
{
	return lun->serial;
}

struct scsi_lun *scsi_lun_create(struct bdev_desc *desc, const char *name)
{
	ASSERT_CONTROL_THREAD();

	struct scsi_lun *lun = zalloc_aligned(sizeof(*lun));

	lun->channels = zalloc_aligned(reactor_count() * sizeof(*lun->channels));
	lun->desc = desc;
	lun->serial = serial_from(name);
	lun->block_shift = __builtin_ctz(lun_shape(lun).block_size);
	/* Not from its UUID, which a bdev that is made again by a script does not keep. */
	uuid_generate_sha1(lun->identity, identity_namespace, name, strlen(name));
	for (unsigned i = 0; i < reactor_count(); i++) {
		lun->channels[i].lun = lun;
		lun->channels[i].desc = desc;
	}
	scsi_lun_resized(lun, false);
	list_append(&luns, &lun->link);
	set_reservation(lun, false);
	scsi_lun_initiator_gone(lun);
	return lun;
}

static void drain_wait(struct scsi_lun *lun)
{
	lun->draining = true;
	for (unsigned i = 0; i < reactor_count(); i++)
		bdev_drain_wait(lun->desc, reactor_at(i), &lun->channels[i].gate);
	lun->draining = false;
}

void scsi_lun_destroy_wait(struct scsi_lun *lun)
{
	mutex_lock_wait(&lun->lock);
	drain_wait(lun);
	mutex_unlock(&lun->lock);
	set_reservation(lun, false);
	list_remove(&lun->link);
	free(lun->serial);
	free(lun->channels);
	free(lun);
}

void scsi_lun_resized(struct scsi_lun *lun, bool announce)
{
	ASSERT_CONTROL_THREAD();
	store_once(lun->blocks, lun_shape(lun).size >> lun->block_shift);
	if (announce)
		lun_set(lun, ATTENTION_CAPACITY, true);
}

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("state", struct scsi_lun, state),
	TAKE_OVER_FIELD("reserves", struct scsi_lun, reserves),
	TAKE_OVER_FIELD("read_errors", struct scsi_lun, read_errors),
	TAKE_OVER_FIELD("write_errors", struct scsi_lun, write_errors),
	{0},
};

json_t *scsi_lun_save(const struct scsi_lun *lun)
{
	return take_over_save_fields(fields, lun, json_object());
}

void scsi_lun_adopt(struct scsi_lun *lun, const json_t *state)
{
	take_over_adopt_fields(fields, lun, state);
	lun_set(lun, PAUSED, false);
}

/*
 * The write cache stays off where it was, though SAM-5 would have the default back: Linux does not
 * look again after a reset, and would go on sending no flushes.
 */
static void reset_state(struct scsi_lun *lun, enum lun_state attention)
{
	lun_set(lun, MODE_WRITE_PROTECT | MODE_DESCRIPTOR_SENSE, false);
	lun_set(lun, attention, true);
	set_reservation(lun, false);
}

void scsi_lun_initiator_gone(struct scsi_lun *lun)
{
	ASSERT_CONTROL_THREAD();
	lun_set(lun, CACHE_UNKNOWN, true);
	if (lun->reserves || lun_is(lun, MODE_WRITE_PROTECT | MODE_DESCRIPTOR_SENSE))
		reset_state(lun, ATTENTION_NEXUS_LOSS);
}

/*
 * The pause ends other initiators' commands to this disk. What lies under the bdev is not reset:
 * other disks may be there, and this one has nothing left in it.
 */
static void reset_wait(struct scsi_lun *lun)
{
	struct bdev *paused = bdev_pause_user_wait(lun->desc);
	struct scsi_lun *sibling;

	for_each_sibling(sibling, lun)
		reset_state(sibling, ATTENTION_LUN_RESET);
	bdev_resume_wait(paused);
}

static void submit_held(void *arg)
{
	struct scsi_lun *lun = arg;
	struct scsi_task *task;

	while ((task = take_task(&lun->channels[reactor_index()].held))) {
		throttle_source = task->io.source;
		scsi_submit(lun, task);
	}
	throttle_source = NULL;
}

void scsi_lun_manage_wait(struct scsi_lun *lun, enum scsi_management function)
{
	mutex_lock_wait(&lun->lock);
	lun_set(lun, PAUSED, true);
	drain_wait(lun);
	if (function == SCSI_RESET_LUN)
		reset_wait(lun);
	else if (function == SCSI_RESET_NEXUS)
		reset_state(lun, ATTENTION_NEXUS_LOSS);
	lun_set(lun, PAUSED, false);
	reactors_call_wait(submit_held, lun);
	mutex_unlock(&lun->lock);
}
