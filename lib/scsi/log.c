/* LOG SENSE (SPC-4, 7.3). Each page has one parameter. */
#include "internal.h"

enum log_page { SUPPORTED = 0x00, WRITE_ERRORS = 0x02, READ_ERRORS = 0x03, EXCEPTIONS = 0x2f };

#define CURRENT_CUMULATIVE 1 /* the thresholds and the defaults are all zero */
#define ALL_SUBPAGES 0xff
#define SUBPAGE_FORMAT 0x40
#define NEVER_SAVED 0x80

/* These fill in a page from byte 4 on, and return the length of that part. */

static size_t put_supported(uint8_t *to, bool with_subpages)
{
	static const uint8_t pages[] = {SUPPORTED, WRITE_ERRORS, READ_ERRORS, EXCEPTIONS};
	static const uint8_t pairs[] = {SUPPORTED,    0, SUPPORTED,   ALL_SUBPAGES,
					WRITE_ERRORS, 0, READ_ERRORS, 0,
					EXCEPTIONS,   0};
	size_t length = with_subpages ? sizeof(pairs) : sizeof(pages);

	memcpy(to, with_subpages ? pairs : pages, length);
	return length;
}

static size_t put_errors(uint8_t *to, uint64_t count)
{
	enum { TOTAL_UNCORRECTED = 6, COUNTER_NEVER_SAVED = 0x20 };

	memcpy(to, (uint8_t[]){0, TOTAL_UNCORRECTED, COUNTER_NEVER_SAVED, sizeof(count)}, 4);
	scsi_put64(to + 4, count);
	return 4 + sizeof(count);
}

/* No failure is predicted, and the temperature is unknown. */
static size_t put_exceptions(uint8_t *to)
{
	static const uint8_t general[] = {0, 0, 0x23 /* binary, never saved */, 4, 0, 0, 0xff, 0};

	memcpy(to, general, sizeof(general));
	return sizeof(general);
}

enum progress log_sense(struct scsi_task *task)
{
	const struct scsi_lun *lun = lun_of(task);
	const uint8_t *cdb = task->cdb;
	uint8_t page = cdb[2] & 0x3f, subpage = cdb[3];
	uint8_t reply[16] = {NEVER_SAVED | (subpage ? SUBPAGE_FORMAT : 0) | page, subpage};
	bool counts = cdb[2] >> 6 == CURRENT_CUMULATIVE;

	if (page == SUPPORTED)
		reply[3] = put_supported(reply + 4, subpage);
	else if (page == WRITE_ERRORS)
		reply[3] = put_errors(reply + 4, counts ? load_once(lun->write_errors) : 0);
	else if (page == READ_ERRORS)
		reply[3] = put_errors(reply + 4, counts ? load_once(lun->read_errors) : 0);
	else if (page == EXCEPTIONS)
		reply[3] = put_exceptions(reply + 4);
	else
		return fail_field(task, 2);
	if (subpage && (page != SUPPORTED || subpage != ALL_SUBPAGES))
		return fail_field(task, 3);
	if (scsi_get16(cdb + 5) > (page == SUPPORTED ? 0 : scsi_get16(reply + 4)))
		return fail_field(task, 5);
	return task_reply(task, reply, 4 + reply[3], scsi_get16(cdb + 7));
}
