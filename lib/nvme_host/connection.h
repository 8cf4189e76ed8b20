/* What the two directions of a connection share. */
#pragma once

#include <penstock/list.h>
#include <penstock/nvme_connection.h>

#define MAX_PARTS 256
#define STAGE_SIZE (128 * KiB)
#define INBOX_SIZE (128 * KiB)

/* A command's ID is its slot, below a count of that slot's uses, so a stale answer finds none. */
#define CID_SLOT NVME_BITS(7, 0)

struct slot {
	struct nvme_command command;
	void *tag; /* NULL while it is free */
	const struct iovec *iov;
	unsigned iov_count;
	uint32_t length;
	uint32_t offset;   /* of the next byte of data, in whichever direction */
	uint32_t send_end; /* the target has room for the data up to here */
	uint16_t cid, ttag;
	uint8_t age;
	bool has_begun;	 /* its command is in a batch, or has been sent */
	bool is_damaged; /* some of its data came with the wrong digest */
	struct list unsent_link;
	uint64_t end_position; /* in the stream, of the last that it has put in a batch */

	struct nvme_dataset_range range;
	struct iovec own_iov; /* of that, or of its copy of a write's data */
};

/* The PDU whose data is on its way. */
struct data_in_transit {
	uint32_t left, digest;
};

struct nvme_connection {
	int fd;
	struct tls *tls;
	struct nvme_connection_terms terms;
	uint32_t capsule_data;
	const char *fault;
	bool has_lost_data;
	char *copies; /* `copy_size` for each slot; or NULL */
	size_t copy_size;

	unsigned depth, free_count;
	uint8_t free_slots[NVME_CONNECTION_MAX_DEPTH]; /* a stack, so that few are in the cache */

	/* Sending. A batch is made when the last has gone: headers in `stage`, data where it is. */
	struct list unsent;
	struct data_in_transit out; /* of the first slot in `unsent` */
	uint64_t batched_position, sent_position;
	unsigned first_part, part_count;
	size_t staged;

	/* Receiving. */
	struct slot *filling; /* whose data, or its digest, comes next; NULL for a header */
	struct data_in_transit in;
	bool ends_command;
	bool owes_ack;	      /* bytes have come since we last sent any */
	uint32_t last_length; /* of a read's PDU, which is the best guess at the next */
	size_t inbox_start, inbox_end;

	struct slot slots[NVME_CONNECTION_MAX_DEPTH];
	struct iovec parts[MAX_PARTS];
	_Alignas(CACHE_LINE) uint8_t stage[STAGE_SIZE];
	uint8_t inbox[INBOX_SIZE];
};

static inline bool sends_data(const struct slot *slot)
{
	const struct nvme_command *command = &slot->command;

	return (command->opcode == NVME_FABRICS_OPCODE ? command->nsid : command->opcode) & 1;
}

/* Describes up to `length` of a slot's next bytes in up to `max` parts, and returns how many. */
unsigned slot_next_parts(const struct slot *slot, size_t length, struct iovec *parts, unsigned max);

/* Judges the errno of a system call that was given these parts, and returns as its caller does. */
bool connection_stopped(struct nvme_connection *connection, const struct iovec *parts,
			unsigned count);
