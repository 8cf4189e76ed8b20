/* Mode pages (SPC-4, 7.5). Each initiator has its own values, and none is saved. */
#include "internal.h"

#define MAX_PAGE_SIZE 20
#define MAX_LIST_SIZE 256
#define PAGE_CODE_MASK 0x3f
#define ALL_SUBPAGES 0xff
#define LONG_DESCRIPTOR_SIZE 16
#define SHORT_DESCRIPTOR_SIZE 8

/* With their defaults. */
static const uint8_t pages[][MAX_PAGE_SIZE] = {
	{SCSI_MODE_ERROR_RECOVERY, 10, 0xc0 /* AWRE, ARRE */},
	{SCSI_MODE_CACHING, 18, 0x04 /* WCE */},
	{SCSI_MODE_CONTROL, 10, 0x02 /* GLTSD */, 0x10 /* any order */, [8] = 0xff,
	 0xff /* may be busy for ever */},
	{SCSI_MODE_EXCEPTIONS, 10, 0x08 /* DEXCPT */},
};

/* The bits that can be changed. Each differs from its default while the LUN has that state. */
static const struct mode_switch {
	uint8_t page, byte, bit;
	enum lun_state state;
} switches[] = {
	{SCSI_MODE_CACHING, 2, 0x04, MODE_WRITE_THROUGH},
	{SCSI_MODE_CONTROL, 2, 0x04, MODE_DESCRIPTOR_SENSE},
	{SCSI_MODE_CONTROL, 4, 0x08, MODE_WRITE_PROTECT},
};

static size_t page_size(const uint8_t *page)
{
	return 2 + page[1];
}

static void flip_switches(uint8_t *page, uint32_t state)
{
	for (size_t i = 0; i < ARRAY_SIZE(switches); i++)
		if (switches[i].page == page[0] && state & switches[i].state)
			page[switches[i].byte] ^= switches[i].bit;
}

static bool is_short_form(const struct scsi_task *task)
{
	return cdb_length(task->cdb[0]) == 6;
}

static size_t header_size(const struct scsi_task *task)
{
	return is_short_form(task) ? 4 : 8;
}

/* The allocation length, or that of the parameter list. */
static uint32_t length_in_cdb(const struct scsi_task *task)
{
	return is_short_form(task) ? task->cdb[4] : scsi_get16(task->cdb + 7);
}

static void put_block_descriptor(const struct scsi_lun *lun, uint8_t *to, size_t size)
{
	uint64_t blocks = load_once(lun->blocks);

	if (size == LONG_DESCRIPTOR_SIZE)
		scsi_put64(to, blocks);
	else
		scsi_put32(to, MIN(blocks, UINT32_MAX));
	scsi_put32(to + size - 4, lun_shape(lun).block_size);
}

/* MODE SENSE */

enum page_control { CURRENT, CHANGEABLE, DEFAULT, SAVED };

static size_t put_pages(const struct scsi_lun *lun, uint8_t code, enum page_control control,
			uint8_t *to)
{
	size_t length = 0;

	for (size_t i = 0; i < ARRAY_SIZE(pages); i++) {
		if (code != pages[i][0] && code != SCSI_MODE_ALL)
			continue;
		memcpy(to + length, pages[i], control == CHANGEABLE ? 2 : page_size(pages[i]));
		if (control != DEFAULT)
			flip_switches(to + length,
				      control == CURRENT ? load_once(lun->state) : ~0U);
		length += page_size(pages[i]);
	}
	return length;
}

static void put_header(const struct scsi_task *task, uint8_t *reply, size_t descriptor_size,
		       size_t length)
{
	enum { WRITE_PROTECTED = 0x80, TAKES_DPO_AND_FUA = 0x10 };
	const struct scsi_lun *lun = lun_of(task);
	bool protected = lun_shape(lun).read_only || lun_is(lun, MODE_WRITE_PROTECT);
	uint8_t traits = TAKES_DPO_AND_FUA | (protected ? WRITE_PROTECTED : 0);

	if (is_short_form(task)) {
		reply[0] = length - 1;
		reply[2] = traits;
		reply[3] = descriptor_size;
	} else {
		scsi_put16(reply, length - 2);
		reply[3] = traits;
		reply[4] = descriptor_size == LONG_DESCRIPTOR_SIZE;
		reply[7] = descriptor_size;
	}
}

/* Whether the pages from `at` on include the caching page, as far as its WCE bit. */
static bool shows_cache(const uint8_t *list, size_t at, size_t length)
{
	for (; at + 2 < length; at += page_size(list + at))
		if (list[at] == SCSI_MODE_CACHING)
			return true;
	return false;
}

enum progress mode_sense(struct scsi_task *task)
{
	enum { NO_DESCRIPTOR = 0x08, LONG_ACCEPTED = 0x10 };
	const uint8_t *cdb = task->cdb;
	enum page_control control = cdb[2] >> 6;
	uint8_t reply[MAX_LIST_SIZE] = {0};
	size_t descriptor_size = 0, length = header_size(task);

	if (control == SAVED)
		return fail(task, SCSI_SENSE_SAVING_NOT_SUPPORTED);
	if (cdb[3] && cdb[3] != ALL_SUBPAGES)
		return fail_field(task, 3);
	if (!(cdb[1] & NO_DESCRIPTOR)) {
		descriptor_size =
			cdb[1] & LONG_ACCEPTED ? LONG_DESCRIPTOR_SIZE : SHORT_DESCRIPTOR_SIZE;
		put_block_descriptor(lun_of(task), reply + length, descriptor_size);
		length += descriptor_size;
	}

	size_t pages_size =
		put_pages(lun_of(task), cdb[2] & PAGE_CODE_MASK, control, reply + length);

	if (!pages_size)
		return fail_field(task, 2);
	put_header(task, reply, descriptor_size, length + pages_size);
	task_reply(task, reply, length + pages_size, length_in_cdb(task));
	if (control == CURRENT && shows_cache(reply, length, task->moved_bytes))
		lun_cache_is_known(lun_of(task));
	return ENDED;
}

/* MODE SELECT. The parsers return where the next part begins, or fail the task and return 0. */

struct selection {
	struct scsi_task *task;
	uint8_t list[MAX_LIST_SIZE];
	size_t length;
	uint32_t on, off; /* states */
};

static size_t cut_short(struct selection *selection)
{
	fail(selection->task, SCSI_SENSE_PARAMETER_LIST_LENGTH);
	return 0;
}

static size_t bad_byte(struct selection *selection, size_t at)
{
	fail_at(selection->task, SCSI_SENSE_INVALID_PARAMETER, at);
	return 0;
}

/* A block descriptor must change nothing. Its count of blocks may be zero, which says so. */
static size_t parse_header(struct selection *selection)
{
	static const uint8_t zeros[8];
	const uint8_t *list = selection->list;
	bool short_form = is_short_form(selection->task);
	size_t at = header_size(selection->task),
	       size = short_form ? list[3] : scsi_get16(list + 6);
	uint8_t ours[LONG_DESCRIPTOR_SIZE] = {0};

	if (selection->length < at + size)
		return cut_short(selection);
	if (!size)
		return at;
	if (size != (!short_form && list[4] & 1 ? LONG_DESCRIPTOR_SIZE : SHORT_DESCRIPTOR_SIZE))
		return bad_byte(selection, short_form ? 3 : 6);
	put_block_descriptor(lun_of(selection->task), ours, size);
	for (size_t i = memcmp(list + at, zeros, size / 2) ? 0 : size / 2; i < size; i++)
		if (list[at + i] != ours[i])
			return bad_byte(selection, at + i);
	return at + size;
}

static size_t parse_page(struct selection *selection, size_t at)
{
	uint8_t *page = selection->list + at;
	const uint8_t *defaults = NULL;
	uint32_t on = 0;

	if (selection->length < at + 2)
		return cut_short(selection);
	page[0] &= 0x7f; /* PS means nothing here */
	for (size_t i = 0; i < ARRAY_SIZE(pages); i++)
		if (pages[i][0] == page[0])
			defaults = pages[i];
	if (!defaults || page[1] != defaults[1])
		return bad_byte(selection, defaults ? at + 1 : at);
	if (selection->length < at + page_size(page))
		return cut_short(selection);

	for (const struct mode_switch *each = switches; each < switches + ARRAY_SIZE(switches);
	     each++) {
		if (each->page != page[0])
			continue;
		if ((page[each->byte] ^ defaults[each->byte]) & each->bit)
			on |= each->state;
		else
			selection->off |= each->state;
	}
	selection->on |= on;
	flip_switches(page, on);
	for (size_t i = 2; i < page_size(page); i++)
		if (page[i] != defaults[i])
			return bad_byte(selection, at + i);
	return at + page_size(page);
}

enum progress mode_select(struct scsi_task *task)
{
	enum { PAGE_FORMAT = 0x10 };
	struct selection selection = {.task = task, .length = length_in_cdb(task)};

	if (!selection.length)
		return ENDED;
	if (selection.length > MIN(task_room(task, true), MAX_LIST_SIZE))
		return fail_field(task, is_short_form(task) ? 4 : 7);
	task_gather(task, 0, selection.list, selection.length);

	size_t at = parse_header(&selection);

	if (at && at < selection.length && !(task->cdb[1] & PAGE_FORMAT))
		return fail_field(task, 1);
	while (at && at < selection.length)
		at = parse_page(&selection, at);
	if (!at)
		return ENDED;
	task->moved_bytes = selection.length;
	lun_set(lun_of(task), selection.on, true);
	lun_set(lun_of(task), selection.off & ~selection.on, false);
	if ((selection.on | selection.off) & MODE_WRITE_THROUGH)
		lun_cache_is_known(lun_of(task));
	/* The initiator will send no more flushes for what is in the cache. */
	return selection.on & (MODE_WRITE_THROUGH | MODE_WRITE_PROTECT) ? task_flush(task) : ENDED;
}
