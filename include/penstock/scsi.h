/*
 * A SCSI disk (SPC-4, SBC-3) on a bdev. It knows no transport.
 *
 * A `struct scsi_lun` is the disk as one initiator sees it, and any number of reactors use it at
 * once. LUNs on the same bdev are one disk to several initiators: they have its identifiers, and
 * share its reservation and its resets.
 *
 * A command is checked whole before it touches any data. Rare, slow ones are carried out on the
 * control thread, where they need no lock but the bdev's.
 */
#pragma once

#include <penstock/bdev.h>
#include <penstock/scsi_wire.h>

#define SCSI_MAX_SENSE_SIZE 20
#define SCSI_MAX_SERIAL_SIZE 200

struct scsi_lun;
struct scsi_task;

struct scsi_transport {
	/* Once, on the submitting reactor, perhaps before scsi_submit() returns. */
	void (*done)(struct scsi_task *task);
	/* Makes `io.iov` and `iov_count` describe only the first `bytes` of the buffer. */
	void (*shorten)(struct scsi_task *task, uint32_t bytes);
};

struct scsi_task {
	/* Set by the transport, as is `io.iov`, which describes the buffer. */
	const struct scsi_transport *transport;
	uint8_t cdb[SCSI_CDB_SIZE];
	uint32_t buffer_bytes;
	uint16_t iov_count;
	bool data_out;	 /* the buffer comes from the initiator */
	bool absent_lun; /* it is addressed to another LUN of the target, where there is none */

	/* The outcome. */
	uint8_t status;
	uint32_t moved_bytes; /* the rest of the buffer is the residual */

	/* The disk's. */
	struct scsi_channel *channel;
	struct bdev_io io;
	struct scsi_failure {
		uint32_t sense : 24, has_detail : 1, as_descriptor : 1;
		uint32_t detail; /* the byte of the field at fault, or of a miscompare */
	} failure;
	struct {
		uint16_t next, count;
	} unmap;
};

/* On any reactor. */
void scsi_submit(struct scsi_lun *lun, struct scsi_task *task);

/* For a task that ended in CHECK CONDITION. Returns the length. */
unsigned scsi_task_sense(const struct scsi_task *task, uint8_t sense[SCSI_MAX_SENSE_SIZE]);

/* The rest is for the control thread. */

/*
 * The descriptor stays the caller's, to activate, and to close once the LUN is destroyed. The
 * disk's serial number and identifiers come from `name`.
 */
struct scsi_lun *scsi_lun_create(struct bdev_desc *desc, const char *name);

/* As much of that name as fits, in the characters that are allowed. */
const char *scsi_lun_serial(const struct scsi_lun *lun);

/*
 * Returns when its commands, and calls below that began earlier, have ended. A reactor may still be
 * in the midst of submitting one, but cannot find the LUN again.
 */
void scsi_lun_destroy_wait(struct scsi_lun *lun);

/* Takes the bdev's new size. With `announce`, the initiator gets a unit attention. */
void scsi_lun_resized(struct scsi_lun *lun, bool announce);

/*
 * Drops what would be in the next initiator's way, with a unit attention if there was any. Like a
 * new LUN, it then writes through until an initiator shows that it knows of the cache.
 */
void scsi_lun_initiator_gone(struct scsi_lun *lun);

/* For a take-over, with no command out: its modes, attentions, reservation and counters. */
json_t *scsi_lun_save(const struct scsi_lun *lun);
void scsi_lun_adopt(struct scsi_lun *lun, const json_t *state);

enum scsi_management {
	SCSI_FINISH_TASKS, /* serves every kind of abort: a bdev cannot take a request back */
	SCSI_RESET_NEXUS,
	SCSI_RESET_LUN,
};

/* Returns when every command that was submitted earlier has ended. Later ones wait until then. */
void scsi_lun_manage_wait(struct scsi_lun *lun, enum scsi_management function);
