/* What SCSI targets and initiators both need of SPC-4 and SBC-3: codes, sense and byte order. */
#pragma once

#include <endian.h>
#include <penstock/util.h>
#include <string.h>

#define SCSI_CDB_SIZE 16 /* of the longest command below */

enum scsi_opcode {
	SCSI_TEST_UNIT_READY = 0x00,
	SCSI_REQUEST_SENSE = 0x03,
	SCSI_READ_6 = 0x08,
	SCSI_WRITE_6 = 0x0a,
	SCSI_INQUIRY = 0x12,
	SCSI_MODE_SELECT_6 = 0x15,
	SCSI_RESERVE_6 = 0x16,
	SCSI_RELEASE_6 = 0x17,
	SCSI_MODE_SENSE_6 = 0x1a,
	SCSI_START_STOP_UNIT = 0x1b,
	SCSI_PREVENT_ALLOW = 0x1e,
	SCSI_READ_CAPACITY_10 = 0x25,
	SCSI_READ_10 = 0x28,
	SCSI_WRITE_10 = 0x2a,
	SCSI_VERIFY_10 = 0x2f,
	SCSI_SYNCHRONIZE_CACHE_10 = 0x35,
	SCSI_WRITE_SAME_10 = 0x41,
	SCSI_UNMAP = 0x42,
	SCSI_LOG_SENSE = 0x4d,
	SCSI_MODE_SELECT_10 = 0x55,
	SCSI_RESERVE_10 = 0x56,
	SCSI_RELEASE_10 = 0x57,
	SCSI_MODE_SENSE_10 = 0x5a,
	SCSI_READ_16 = 0x88,
	SCSI_COMPARE_AND_WRITE = 0x89,
	SCSI_WRITE_16 = 0x8a,
	SCSI_VERIFY_16 = 0x8f,
	SCSI_SYNCHRONIZE_CACHE_16 = 0x91,
	SCSI_WRITE_SAME_16 = 0x93,
	SCSI_SERVICE_ACTION_IN_16 = 0x9e,
	SCSI_REPORT_LUNS = 0xa0,
	SCSI_MAINTENANCE_IN = 0xa3,
	SCSI_READ_12 = 0xa8,
	SCSI_WRITE_12 = 0xaa,
	SCSI_VERIFY_12 = 0xaf,
};

enum scsi_service_action {
	SCSI_REPORT_SUPPORTED_OPCODES = 0x0c, /* of MAINTENANCE IN */
	SCSI_READ_CAPACITY_16 = 0x10,	      /* of SERVICE ACTION IN */
	SCSI_GET_LBA_STATUS = 0x12,	      /* likewise */
};

/* In byte 1 of a CDB. */
#define SCSI_CDB_DPO 0x10
#define SCSI_CDB_FUA 0x08
#define SCSI_CDB_UNMAP 0x08 /* of WRITE SAME */

enum scsi_status {
	SCSI_GOOD = 0x00,
	SCSI_CHECK_CONDITION = 0x02,
	SCSI_BUSY = 0x08,
	SCSI_RESERVATION_CONFLICT = 0x18,
	SCSI_TASK_SET_FULL = 0x28,
};

enum scsi_vpd_page {
	SCSI_VPD_SUPPORTED = 0x00,
	SCSI_VPD_SERIAL = 0x80,
	SCSI_VPD_IDENTIFICATION = 0x83,
	SCSI_VPD_BLOCK_LIMITS = 0xb0,
	SCSI_VPD_CHARACTERISTICS = 0xb1,
	SCSI_VPD_PROVISIONING = 0xb2,
};

enum scsi_mode_page {
	SCSI_MODE_ERROR_RECOVERY = 0x01,
	SCSI_MODE_CACHING = 0x08,
	SCSI_MODE_CONTROL = 0x0a,
	SCSI_MODE_EXCEPTIONS = 0x1c,
	SCSI_MODE_ALL = 0x3f,
};

enum scsi_sense_key {
	SCSI_KEY_NO_SENSE = 0x0,
	SCSI_KEY_RECOVERED_ERROR = 0x1,
	SCSI_KEY_NOT_READY = 0x2,
	SCSI_KEY_MEDIUM_ERROR = 0x3,
	SCSI_KEY_HARDWARE_ERROR = 0x4,
	SCSI_KEY_ILLEGAL_REQUEST = 0x5,
	SCSI_KEY_UNIT_ATTENTION = 0x6,
	SCSI_KEY_DATA_PROTECT = 0x7,
	SCSI_KEY_ABORTED_COMMAND = 0xb,
	SCSI_KEY_MISCOMPARE = 0xe,
};

/* A sense key, an additional sense code and its qualifier, a byte each. */
enum scsi_sense {
	SCSI_SENSE_NONE = 0,
	SCSI_SENSE_NEEDS_INTERVENTION = 0x020403,
	SCSI_SENSE_WRITE_ERROR = 0x030c00,
	SCSI_SENSE_READ_ERROR = 0x031100,
	SCSI_SENSE_TARGET_FAILURE = 0x044400,
	SCSI_SENSE_PARAMETER_LIST_LENGTH = 0x051a00,
	SCSI_SENSE_INVALID_OPCODE = 0x052000,
	SCSI_SENSE_LBA_OUT_OF_RANGE = 0x052100,
	SCSI_SENSE_INVALID_FIELD_IN_CDB = 0x052400,
	SCSI_SENSE_NO_SUCH_LUN = 0x052500,
	SCSI_SENSE_INVALID_PARAMETER = 0x052600,
	SCSI_SENSE_SAVING_NOT_SUPPORTED = 0x053900,
	SCSI_SENSE_LUN_RESET = 0x062903,
	SCSI_SENSE_NEXUS_LOSS = 0x062907,
	SCSI_SENSE_CAPACITY_CHANGED = 0x062a09,
	SCSI_SENSE_WRITE_PROTECTED = 0x072700,
	SCSI_SENSE_SOFTWARE_WRITE_PROTECTED = 0x072702,
	SCSI_SENSE_OUT_OF_SPACE = 0x072707,
	SCSI_SENSE_INSUFFICIENT_RESOURCES = 0x0b5503,
	SCSI_SENSE_MISCOMPARE = 0x0e1d00,
};

#define SCSI_SENSE_FIXED 0x70
#define SCSI_SENSE_DESCRIPTOR 0x72

/* From sense data of either format. SCSI_SENSE_NONE where it is of neither, or too short. */
static inline uint32_t scsi_sense_parse(const uint8_t *data, size_t length)
{
	if (length >= 4 && (data[0] & 0x7e) == SCSI_SENSE_DESCRIPTOR)
		return (data[1] & 0xf) << 16 | data[2] << 8 | data[3];
	if (length >= 14 && (data[0] & 0x7e) == SCSI_SENSE_FIXED)
		return (data[2] & 0xf) << 16 | data[12] << 8 | data[13];
	return SCSI_SENSE_NONE;
}

/* scsi_get16(), scsi_put16(), and the same for 32 and 64 bits: big-endian, at any alignment. */
#define SCSI_ACCESSORS(bits)                                                 \
	static inline uint##bits##_t scsi_get##bits(const uint8_t *from)     \
	{                                                                    \
		uint##bits##_t value;                                        \
                                                                             \
		memcpy(&value, from, sizeof(value));                         \
		return be##bits##toh(value);                                 \
	}                                                                    \
	static inline void scsi_put##bits(uint8_t *to, uint##bits##_t value) \
	{                                                                    \
		value = htobe##bits(value);                                  \
		memcpy(to, &value, sizeof(value));                           \
	}

SCSI_ACCESSORS(16)
SCSI_ACCESSORS(32)
SCSI_ACCESSORS(64)
