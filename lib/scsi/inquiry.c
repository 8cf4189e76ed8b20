/* What the disk says that it is: INQUIRY with its vital product data, and REPORT LUNS. */
#include "internal.h"

#define VENDOR "PENSTOCK"
#define PRODUCT "Disk            "
#define REVISION "0001"
#define NO_UNIT 0x7f /* peripheral qualifier 3, and no device type */
#define STANDARD_SIZE 96
#define REPLY_SIZE 256

static size_t put_standard(uint8_t *reply)
{
	enum { SAM_5 = 0x00a0, SPC_4 = 0x0460, SBC_3 = 0x04c0 };
	static const char names[] = VENDOR PRODUCT REVISION;

	reply[2] = 6;	 /* SPC-4 */
	reply[3] = 0x12; /* HISUP, and the only response format */
	reply[4] = STANDARD_SIZE - 5;
	reply[7] = 0x02; /* CMDQUE */
	memcpy(reply + 8, names, sizeof(names) - 1);
	scsi_put16(reply + 58, SAM_5);
	scsi_put16(reply + 60, SPC_4);
	scsi_put16(reply + 62, SBC_3);
	return STANDARD_SIZE;
}

/* The functions below fill in a zeroed page from byte 4 on, and return its whole length. */

static size_t put_serial(const struct scsi_lun *lun, uint8_t *page)
{
	size_t length = strlen(lun->serial);

	memcpy(page + 4, lun->serial, length);
	return 4 + length;
}

static size_t put_identification(const struct scsi_lun *lun, uint8_t *page)
{
	enum {
		BINARY = 1,
		ASCII = 2,
		T10_VENDOR = 1,
		NAA = 3,
		LOCALLY_ASSIGNED = 0x30,
		NAA_SIZE = 8
	};
	uint8_t *naa = page + 4, *t10 = naa + 4 + NAA_SIZE;
	size_t vendor_size = sizeof(VENDOR) - 1, t10_size = vendor_size + UUID_STR_LEN - 1;

	memcpy(naa, (uint8_t[]){BINARY, NAA, 0, NAA_SIZE}, 4);
	memcpy(naa + 4, lun->identity + 8, NAA_SIZE);
	naa[4] = LOCALLY_ASSIGNED | (naa[4] & 0x0f);

	memcpy(t10, (uint8_t[]){ASCII, T10_VENDOR, 0, t10_size}, 4);
	memcpy(t10 + 4, VENDOR, vendor_size);
	uuid_unparse_lower(lun->identity, (char *)t10 + 4 + vendor_size);
	return t10 + 4 + t10_size - page;
}

static size_t put_block_limits(const struct scsi_lun *lun, uint8_t *page)
{
	struct bdev_shape shape = lun_shape(lun);
	uint64_t longest_read = longest_command(lun, BDEV_READ, MAX_TRANSFER_BYTES);
	uint64_t longest_transfer = longest_command(lun, BDEV_WRITE, longest_read);
	unsigned shift = lun->block_shift;

	page[5] = max_compare_blocks(lun);
	scsi_put16(page + 6, MIN(shape.preferred_write_size >> shift, UINT16_MAX));
	scsi_put32(page + 8, longest_transfer >> shift);
	scsi_put32(page + 12,
		   MIN(shape.boundary ?: shape.optimal_write_size, longest_transfer) >> shift);
	if (lun_is_thin(lun)) {
		scsi_put32(page + 20, MAX_UNMAP_BYTES >> shift);
		scsi_put32(page + 24, MAX_UNMAP_DESCRIPTORS);
		scsi_put32(page + 28, shape.unmap_granularity >> shift);
		page[32] = 0x80; /* UGAVALID, with an alignment of 0 */
	}
	scsi_put64(page + 36, longest_command(lun, BDEV_WRITE, MAX_WRITE_SAME_BYTES) >> shift);
	return 64;
}

static size_t put_characteristics(const struct scsi_lun *lun, uint8_t *page)
{
	(void)lun;
	scsi_put16(page + 4, 1); /* it does not rotate */
	return 64;
}

static size_t put_provisioning(const struct scsi_lun *lun, uint8_t *page)
{
	if (lun_is_thin(lun)) {
		page[5] = 0xe0; /* UNMAP, and both sizes of WRITE SAME, can unmap */
		page[6] = 2;	/* thin */
	}
	return 8;
}

static size_t put_supported(const struct scsi_lun *lun, uint8_t *page);

static const struct {
	uint8_t code;
	size_t (*put)(const struct scsi_lun *lun, uint8_t *page);
} pages[] = {
	{SCSI_VPD_SUPPORTED, put_supported},
	{SCSI_VPD_SERIAL, put_serial},
	{SCSI_VPD_IDENTIFICATION, put_identification},
	{SCSI_VPD_BLOCK_LIMITS, put_block_limits},
	{SCSI_VPD_CHARACTERISTICS, put_characteristics},
	{SCSI_VPD_PROVISIONING, put_provisioning},
};

static size_t put_supported(const struct scsi_lun *lun, uint8_t *page)
{
	(void)lun;
	for (size_t i = 0; i < ARRAY_SIZE(pages); i++)
		page[4 + i] = pages[i].code;
	return 4 + ARRAY_SIZE(pages);
}

enum progress answer_inquiry(struct scsi_task *task)
{
	uint8_t reply[REPLY_SIZE] = {task->absent_lun ? NO_UNIT : 0}, code = task->cdb[2];
	uint32_t allowed = scsi_get16(task->cdb + 3);

	if (!task->cdb[1])
		return code ? fail_field(task, 2)
			    : task_reply(task, reply, put_standard(reply), allowed);
	if (task->absent_lun)
		return fail(task, SCSI_SENSE_NO_SUCH_LUN);
	for (size_t i = 0; i < ARRAY_SIZE(pages); i++) {
		if (pages[i].code != code)
			continue;

		size_t length = pages[i].put(lun_of(task), reply);

		reply[1] = code;
		scsi_put16(reply + 2, length - 4);
		return task_reply(task, reply, length, allowed);
	}
	return fail_field(task, 2);
}

/* Only the control thread knows the rate limits. */
enum progress inquiry(struct scsi_task *task)
{
	if (task->cdb[1] && task->cdb[2] == SCSI_VPD_BLOCK_LIMITS)
		return task_hand_to_fiber(task);
	return answer_inquiry(task);
}

/* A target has LUN 0 and no other. */
enum progress report_luns(struct scsi_task *task)
{
	enum { ORDINARY, WELL_KNOWN, ALL };
	uint32_t list_size = task->cdb[2] == WELL_KNOWN ? 0 : 8;
	uint8_t reply[16] = {0};

	if (task->cdb[2] > ALL)
		return fail_field(task, 2);
	scsi_put32(reply, list_size);
	return task_reply(task, reply, 8 + list_size, scsi_get32(task->cdb + 6));
}
