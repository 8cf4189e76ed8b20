/*
 * NVM Express 1.4, as both a driver and a controller see it: registers, commands, statuses and
 * data structures. Fields have the specification's abbreviations, so that they can be looked up.
 */
#pragma once

#include <penstock/util.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "NVMe's fields are used as they are");

/* A field of a register or a dword is named by its mask. */
#define NVME_BITS(high, low) ((~UINT64_C(0) >> (63 - (high))) & (~UINT64_C(0) << (low)))
#define NVME_GET(mask, word) (((word) & (mask)) >> __builtin_ctzll(mask))
#define NVME_PUT(mask, value) ((uint64_t)(value) << __builtin_ctzll(mask) & (mask))

#define NVME_PCI_CLASS 0x010802
#define NVME_MIN_PAGE_SIZE 4096
#define NVME_ALL_NAMESPACES 0xffffffffU
#define NVME_VERSION(major, minor) ((major) << 16 | (minor) << 8)

/* Registers */

enum nvme_register {
	NVME_REG_CAP = 0x00, /* 64 bits */
	NVME_REG_VS = 0x08,
	NVME_REG_INTMS = 0x0c,
	NVME_REG_INTMC = 0x10,
	NVME_REG_CC = 0x14,
	NVME_REG_CSTS = 0x1c,
	NVME_REG_NSSR = 0x20,
	NVME_REG_AQA = 0x24,
	NVME_REG_ASQ = 0x28,  /* 64 bits */
	NVME_REG_ACQ = 0x30,  /* 64 bits */
	NVME_REG_CRTO = 0x68, /* from NVMe 2.0 */
	NVME_REG_DOORBELLS = 0x1000,
};

#define NVME_CAP_MQES NVME_BITS(15, 0) /* entries in the largest queue, less one */
#define NVME_CAP_CQR BIT(16)
#define NVME_CAP_TO NVME_BITS(31, 24)	 /* in 500 ms */
#define NVME_CAP_DSTRD NVME_BITS(35, 32) /* doorbells are 4 << DSTRD bytes apart */
#define NVME_CAP_NSSRS BIT(36)
#define NVME_CAP_CSS_NVM BIT(37)
#define NVME_CAP_MPSMIN NVME_BITS(51, 48) /* pages of 4096 << MPSMIN bytes */
#define NVME_CAP_MPSMAX NVME_BITS(55, 52)
#define NVME_CAP_CRWMS BIT(59) /* CRTO holds */

#define NVME_CRTO_CRWMT NVME_BITS(15, 0) /* until it is ready with its media, in 500 ms */

#define NVME_CC_EN BIT(0)
#define NVME_CC_CSS NVME_BITS(6, 4)
#define NVME_CC_MPS NVME_BITS(10, 7)
#define NVME_CC_AMS NVME_BITS(13, 11)
#define NVME_CC_SHN NVME_BITS(15, 14)
#define NVME_CC_IOSQES NVME_BITS(19, 16)
#define NVME_CC_IOCQES NVME_BITS(23, 20)
enum { NVME_SHN_NONE, NVME_SHN_NORMAL, NVME_SHN_ABRUPT };

#define NVME_CSTS_RDY BIT(0)
#define NVME_CSTS_CFS BIT(1)
#define NVME_CSTS_SHST NVME_BITS(3, 2)
enum { NVME_SHST_NONE, NVME_SHST_OCCURRING, NVME_SHST_COMPLETE };
#define NVME_CSTS_PP BIT(5) /* processing is paused, as while firmware is activated */

#define NVME_AQA_ASQS NVME_BITS(11, 0) /* entries, less one */
#define NVME_AQA_ACQS NVME_BITS(27, 16)

/* From the first doorbell, or from the start of a shadow doorbell or event index page. */
static inline size_t nvme_sq_doorbell_offset(unsigned queue_id, size_t stride)
{
	return stride * 2 * queue_id;
}

static inline size_t nvme_cq_doorbell_offset(unsigned queue_id, size_t stride)
{
	return nvme_sq_doorbell_offset(queue_id, stride) + stride;
}

/* Commands */

struct nvme_sgl {
	uint64_t address;
	uint32_t length;
	uint8_t reserved[3];
	uint8_t type;
};

enum nvme_sgl_type {
	NVME_SGL_DATA = 0x00,
	NVME_SGL_BIT_BUCKET = 0x10,
	NVME_SGL_SEGMENT = 0x20,
	NVME_SGL_LAST_SEGMENT = 0x30,
};

struct nvme_command {
	uint8_t opcode;
	uint8_t flags;
	uint16_t cid;
	uint32_t nsid;
	uint32_t cdw2, cdw3;
	uint64_t mptr;
	union {
		struct {
			uint64_t prp1, prp2;
		};
		struct nvme_sgl sgl;
	};
	union {
		struct {
			uint32_t cdw10, cdw11;
		};
		uint64_t slba;
	};
	uint32_t cdw12, cdw13, cdw14, cdw15;
};

#define NVME_FLAGS_FUSE NVME_BITS(1, 0)
#define NVME_FLAGS_PSDT NVME_BITS(7, 6)
#define NVME_FLAGS_SGL BIT(6)

struct nvme_completion {
	uint32_t result;
	uint32_t reserved;
	uint16_t sq_head, sq_id;
	uint16_t cid;
	uint16_t status; /* the phase in bit 0, and above it an enum nvme_status */
};

#define NVME_SQE_SHIFT 6
#define NVME_CQE_SHIFT 4
_Static_assert(sizeof(struct nvme_sgl) == 16, "as specified");
_Static_assert(sizeof(struct nvme_command) == 1 << NVME_SQE_SHIFT, "as specified");
_Static_assert(sizeof(struct nvme_completion) == 1 << NVME_CQE_SHIFT, "as specified");

enum nvme_admin_opcode {
	NVME_ADMIN_DELETE_SQ = 0x00,
	NVME_ADMIN_CREATE_SQ = 0x01,
	NVME_ADMIN_GET_LOG_PAGE = 0x02,
	NVME_ADMIN_DELETE_CQ = 0x04,
	NVME_ADMIN_CREATE_CQ = 0x05,
	NVME_ADMIN_IDENTIFY = 0x06,
	NVME_ADMIN_ABORT = 0x08,
	NVME_ADMIN_SET_FEATURES = 0x09,
	NVME_ADMIN_GET_FEATURES = 0x0a,
	NVME_ADMIN_ASYNC_EVENT = 0x0c,
	NVME_ADMIN_MANAGE_NAMESPACE = 0x0d,
	NVME_ADMIN_FIRMWARE_COMMIT = 0x10,
	NVME_ADMIN_FIRMWARE_DOWNLOAD = 0x11,
	NVME_ADMIN_SELF_TEST = 0x14,
	NVME_ADMIN_ATTACH_NAMESPACE = 0x15,
	NVME_ADMIN_KEEP_ALIVE = 0x18,
	NVME_ADMIN_DOORBELL_BUFFER = 0x7c, /* PRP1: shadow doorbells; PRP2: event indexes */
	NVME_ADMIN_FORMAT = 0x80,
	NVME_ADMIN_SECURITY_SEND = 0x81,
	NVME_ADMIN_SECURITY_RECEIVE = 0x82,
	NVME_ADMIN_SANITIZE = 0x84,
};

enum nvme_io_opcode {
	NVME_IO_FLUSH = 0x00,
	NVME_IO_WRITE = 0x01,
	NVME_IO_READ = 0x02,
	NVME_IO_COMPARE = 0x05,
	NVME_IO_WRITE_ZEROES = 0x08,
	NVME_IO_DATASET = 0x09,
	NVME_IO_VERIFY = 0x0c,
};

/* Which way any opcode's data goes. */
#define NVME_OPCODE_TO_CONTROLLER BIT(0)
#define NVME_OPCODE_TO_HOST BIT(1)

/* Creating and deleting queues. */
#define NVME_QUEUE_ID NVME_BITS(15, 0)	  /* dword 10 */
#define NVME_QUEUE_SIZE NVME_BITS(31, 16) /* dword 10: entries, less one */
#define NVME_QUEUE_CONTIGUOUS BIT(0)	  /* dword 11 */
#define NVME_CQ_INTERRUPTS BIT(1)	  /* dword 11 */
#define NVME_CQ_VECTOR NVME_BITS(31, 16)  /* dword 11 */
#define NVME_SQ_CQ_ID NVME_BITS(31, 16)	  /* dword 11 */

/* Abort's dword 10. */
#define NVME_ABORT_SQ_ID NVME_BITS(15, 0)
#define NVME_ABORT_CID NVME_BITS(31, 16)

/* Dword 12 of a read, a write and write zeroes. */
#define NVME_RW_BLOCKS NVME_BITS(15, 0) /* less one */
#define NVME_RW_DEALLOCATE BIT(25)
#define NVME_RW_FUA BIT(30)
#define NVME_RW_MAX_BLOCKS 65536

#define NVME_DATASET_RANGES NVME_BITS(7, 0) /* dword 10: less one */
#define NVME_DATASET_DEALLOCATE BIT(2)	    /* dword 11 */
#define NVME_DATASET_MAX_RANGES 256

struct nvme_dataset_range {
	uint32_t attributes;
	uint32_t blocks;
	uint64_t slba;
};

/* Statuses: the type in bits 8 to 10, and the code below it. */

enum nvme_status {
	NVME_SUCCESS = 0x000,
	NVME_INVALID_OPCODE = 0x001,
	NVME_INVALID_FIELD = 0x002,
	NVME_COMMAND_ID_CONFLICT = 0x003,
	NVME_DATA_TRANSFER_ERROR = 0x004,
	NVME_INTERNAL_ERROR = 0x006,
	NVME_ABORT_REQUESTED = 0x007,
	NVME_ABORTED_SQ_DELETED = 0x008,
	NVME_INVALID_NAMESPACE = 0x00b,
	NVME_COMMAND_SEQUENCE_ERROR = 0x00c,
	NVME_INVALID_SGL_SEGMENT = 0x00d,
	NVME_INVALID_SGL_COUNT = 0x00e,
	NVME_INVALID_SGL_LENGTH = 0x00f,
	NVME_INVALID_SGL_TYPE = 0x011,
	NVME_INVALID_PRP_OFFSET = 0x013,
	NVME_WRITE_PROTECTED = 0x020,
	NVME_INVALID_COMMAND_SET = 0x02c,
	NVME_LBA_OUT_OF_RANGE = 0x080,
	NVME_CAPACITY_EXCEEDED = 0x081,
	NVME_NAMESPACE_NOT_READY = 0x082,

	NVME_INVALID_CQ = 0x100,
	NVME_INVALID_QUEUE_ID = 0x101,
	NVME_INVALID_QUEUE_SIZE = 0x102,
	NVME_ABORT_LIMIT_EXCEEDED = 0x103,
	NVME_ASYNC_EVENT_LIMIT_EXCEEDED = 0x105,
	NVME_INVALID_VECTOR = 0x108,
	NVME_INVALID_LOG_PAGE = 0x109,
	NVME_INVALID_QUEUE_DELETION = 0x10c,
	NVME_FEATURE_NOT_SAVEABLE = 0x10d,
	NVME_FEATURE_NOT_CHANGEABLE = 0x10e,
	NVME_WRITE_TO_READ_ONLY_RANGE = 0x182,

	NVME_WRITE_FAULT = 0x280,
	NVME_UNRECOVERED_READ_ERROR = 0x281,
	NVME_COMPARE_FAILURE = 0x285,
};

#define NVME_STATUS_CODE NVME_BITS(10, 0)
#define NVME_STATUS_DNR BIT(14) /* do not retry */

/* Identify */

enum nvme_identify_cns {
	NVME_IDENTIFY_NAMESPACE = 0x00,
	NVME_IDENTIFY_CONTROLLER = 0x01,
	NVME_IDENTIFY_ACTIVE_NAMESPACES = 0x02,
	NVME_IDENTIFY_DESCRIPTORS = 0x03,
	NVME_IDENTIFY_CSI_NAMESPACE = 0x05, /* these two are from NVMe 2.0 */
	NVME_IDENTIFY_CSI_CONTROLLER = 0x06,
};

#define NVME_IDENTIFY_SIZE 4096

struct nvme_identify_controller {
	uint16_t vid, ssvid;
	char sn[20], mn[40], fr[8]; /* padded with spaces */
	uint8_t rab, ieee[3], cmic;
	uint8_t mdts; /* 1 << MDTS of the smallest pages; 0: no limit */
	uint16_t cntlid;
	uint32_t ver, rtd3r;
	uint32_t rtd3e; /* what a shutdown takes, in microseconds */
	uint32_t oaes, ctratt;
	uint8_t reserved100[11], cntrltype, fguid[16];
	uint8_t reserved128[128];
	uint16_t oacs;
	uint8_t acl, aerl, frmw, lpa, elpe, npss, avscc, apsta;
	uint16_t wctemp, cctemp;
	uint16_t mtfa;	       /* the longest pause to activate firmware, in 100 ms */
	uint32_t hmpre, hmmin; /* the host memory that it would like, and needs, in 4 KiB */
	uint8_t reserved280[40];
	uint16_t kas;
	uint8_t reserved322[10];
	uint32_t hmminds; /* the smallest piece of that memory, in 4 KiB */
	uint16_t hmmaxd;  /* the most pieces, or 0 */
	uint8_t reserved338[4];
	uint8_t anatt, anacap; /* ANATT: the longest transition, in seconds */
	uint32_t anagrpmax, nanagrpid;
	uint8_t reserved352[34];
	uint16_t cqt; /* how long commands may outlast their host, in milliseconds */
	uint8_t reserved388[124];
	uint8_t sqes, cqes;
	uint16_t maxcmd;
	uint32_t nn;
	uint16_t oncs, fuses;
	uint8_t fna, vwc;
	uint16_t awun, awupf;
	uint8_t nvscc, nwpc;
	uint16_t acwu, reserved534;
	uint32_t sgls, mnan;
	uint8_t reserved544[224];
	char subnqn[256];
	uint8_t reserved1024[768];
	uint32_t ioccsz, iorcsz; /* a fabric's capsules, in 16 bytes */
	uint16_t icdoff;
	uint8_t fcatt, msdbd;
	uint8_t reserved1804[244];
	uint8_t psd[32][32];
	uint8_t vendor[1024];
};

#define NVME_CMIC_MULTI_CONTROLLER BIT(1)
#define NVME_CMIC_ANA BIT(3)
#define NVME_OAES_NAMESPACE_CHANGES BIT(8)
#define NVME_OACS_SECURITY BIT(0)
#define NVME_OACS_FORMAT BIT(1)
#define NVME_OACS_FIRMWARE BIT(2)
#define NVME_OACS_NAMESPACES BIT(3)
#define NVME_OACS_DOORBELL_BUFFER BIT(8)
#define NVME_ONCS_COMPARE BIT(0)
#define NVME_ONCS_DATASET BIT(2)
#define NVME_ONCS_WRITE_ZEROES BIT(3)
#define NVME_FNA_ALL_NAMESPACES NVME_BITS(1, 0) /* a format, or its erasing, takes them all */
#define NVME_VWC_PRESENT BIT(0)
#define NVME_SGLS_SUPPORT NVME_BITS(1, 0)
enum { NVME_SGLS_NONE, NVME_SGLS_ANY_ALIGNMENT, NVME_SGLS_DWORD_ALIGNED };

struct nvme_lba_format {
	uint16_t ms;   /* bytes of metadata */
	uint8_t lbads; /* blocks of 1 << LBADS bytes */
	uint8_t rp;
};

struct nvme_identify_namespace {
	uint64_t nsze, ncap, nuse;
	uint8_t nsfeat, nlbaf, flbas, mc, dpc, dps, nmic, rescap, fpi, dlfeat;
	uint16_t nawun, nawupf, nacwu, nabsn, nabo, nabspf, noiob;
	uint8_t nvmcap[16];
	uint16_t npwg, npwa, npdg, npda, nows;
	uint8_t reserved74[18];
	uint32_t anagrpid;
	uint8_t reserved96[3], nsattr;
	uint16_t nvmsetid, endgid;
	uint8_t nguid[16], eui64[8];
	struct nvme_lba_format lbaf[64]; /* 16 before NVMe 2.0 */
	uint8_t vendor[3712];
};

#define NVME_NSFEAT_THIN BIT(0)
#define NVME_NSFEAT_ATOMICS BIT(1) /* NAWUN, NAWUPF and NACWU hold */
#define NVME_NSFEAT_OPTPERF BIT(4) /* NPWG to NOWS hold */
#define NVME_FLBAS_INDEX NVME_BITS(3, 0)
#define NVME_FLBAS_INDEX_HIGH NVME_BITS(6, 5)
#define NVME_NMIC_SHARED BIT(0)
#define NVME_DLFEAT_READS NVME_BITS(2, 0) /* what a deallocated block reads as */
enum { NVME_DLFEAT_UNKNOWN, NVME_DLFEAT_ZEROS, NVME_DLFEAT_ONES };
#define NVME_DLFEAT_WRITE_ZEROES BIT(3) /* write zeroes takes NVME_RW_DEALLOCATE */
#define NVME_NSATTR_WRITE_PROTECTED BIT(0)

/* A list of these ends with one of length 0. */
struct nvme_descriptor {
	uint8_t type, length;
	uint8_t reserved[2];
	uint8_t id[];
};

enum { NVME_ID_EUI64 = 1, NVME_ID_NGUID, NVME_ID_UUID, NVME_ID_CSI };

/* The limits of the NVM command set, from NVMe 2.0. Zero means none. */
struct nvme_identify_nvm_controller {
	uint8_t vsl;
	uint8_t wzsl; /* of write zeroes, as MDTS */
	uint8_t wusl, dmrl;
	uint32_t dmrsl; /* blocks in one range to deallocate */
	uint64_t dmsl;	/* blocks in all of them */
	uint8_t reserved16[4080];
};

_Static_assert(sizeof(struct nvme_identify_controller) == NVME_IDENTIFY_SIZE, "as specified");
_Static_assert(offsetof(struct nvme_identify_controller, oacs) == 256, "as specified");
_Static_assert(offsetof(struct nvme_identify_controller, sgls) == 536, "as specified");
_Static_assert(sizeof(struct nvme_identify_namespace) == NVME_IDENTIFY_SIZE, "as specified");
_Static_assert(offsetof(struct nvme_identify_namespace, nguid) == 104, "as specified");
_Static_assert(sizeof(struct nvme_identify_nvm_controller) == NVME_IDENTIFY_SIZE, "as specified");

/* Features */

enum nvme_feature {
	NVME_FEATURE_ARBITRATION = 0x01,
	NVME_FEATURE_POWER = 0x02,
	NVME_FEATURE_TEMPERATURE = 0x04,
	NVME_FEATURE_ERROR_RECOVERY = 0x05,
	NVME_FEATURE_WRITE_CACHE = 0x06,
	NVME_FEATURE_QUEUES = 0x07,
	NVME_FEATURE_COALESCING = 0x08,
	NVME_FEATURE_VECTOR = 0x09,
	NVME_FEATURE_ATOMICITY = 0x0a,
	NVME_FEATURE_ASYNC_EVENTS = 0x0b,
	NVME_FEATURE_HOST_MEMORY = 0x0d,
	NVME_FEATURE_KEEP_ALIVE = 0x0f,
};

#define NVME_FEATURE_ID NVME_BITS(7, 0)	     /* dword 10 */
#define NVME_FEATURE_SELECT NVME_BITS(10, 8) /* dword 10 of Get Features */
#define NVME_FEATURE_SAVE BIT(31)	     /* dword 10 of Set Features */
#define NVME_QUEUES_SQ NVME_BITS(15, 0)	     /* I/O queues, less one */
#define NVME_QUEUES_CQ NVME_BITS(31, 16)
#define NVME_EVENTS_HEALTH NVME_BITS(4, 0) /* the critical warnings that every version has */
#define NVME_EVENTS_NAMESPACES BIT(8)
/* Dword 12 has its pages, 13 and 14 the address of a list of pieces, and 15 their count. */
#define NVME_HOST_MEMORY_ENABLE BIT(0)

struct nvme_host_memory_piece {
	uint64_t address;
	uint32_t pages, reserved;
};

/* The result of an asynchronous event request. */

#define NVME_EVENT_TYPE NVME_BITS(2, 0)
#define NVME_EVENT_INFO NVME_BITS(15, 8)
#define NVME_EVENT_LOG NVME_BITS(23, 16) /* reading it lets the next event of the type come */
enum { NVME_EVENT_ERROR, NVME_EVENT_HEALTH, NVME_EVENT_NOTICE };
enum { NVME_NOTICE_NAMESPACES };

/* Logs */

enum nvme_log {
	NVME_LOG_ERRORS = 0x01,
	NVME_LOG_HEALTH = 0x02,
	NVME_LOG_FIRMWARE = 0x03,
	NVME_LOG_CHANGED_NAMESPACES = 0x04,
	NVME_LOG_EFFECTS = 0x05,
};

/* Dwords 12 and 13 hold the offset. */
#define NVME_LOG_ID NVME_BITS(7, 0)	      /* dword 10 */
#define NVME_LOG_RETAIN_EVENT BIT(15)	      /* dword 10 */
#define NVME_LOG_DWORDS_LOW NVME_BITS(31, 16) /* dword 10: less one */
#define NVME_LOG_DWORDS_HIGH NVME_BITS(15, 0) /* dword 11 */

struct nvme_u128 {
	uint64_t low, high;
};

struct __attribute__((packed, aligned(8))) nvme_health_log {
	uint8_t critical_warning;
	uint16_t temperature_kelvin;
	uint8_t available_spare, available_spare_threshold, percentage_used;
	uint8_t reserved6[26];
	struct nvme_u128 data_units_read, data_units_written; /* in 512,000 bytes */
	struct nvme_u128 host_reads, host_writes, busy_minutes;
	struct nvme_u128 power_cycles, power_on_hours, unsafe_shutdowns;
	struct nvme_u128 media_errors, error_log_entries;
	uint32_t warning_temperature_minutes, critical_temperature_minutes;
	uint16_t sensor_kelvin[8];
	uint8_t reserved216[296];
};

struct nvme_error_log_entry {
	uint64_t count;
	uint16_t sq_id, cid, status, location;
	uint64_t lba;
	uint32_t nsid;
	uint8_t reserved28[36];
};

struct nvme_firmware_log {
	uint8_t afi, reserved1[7];
	char revision[7][8];
	uint8_t reserved64[448];
};

_Static_assert(sizeof(struct nvme_health_log) == 512, "as specified");
_Static_assert(sizeof(struct nvme_error_log_entry) == 64, "as specified");
_Static_assert(sizeof(struct nvme_firmware_log) == 512, "as specified");
