/*
 * The 512e bdev: 512-byte sectors on a base with larger blocks.
 *
 * A write of part of a block is merged: the block is read, changed and written whole. Nothing else
 * may write that block meanwhile, so both kinds of write then take a range lock. Most guests hardly
 * ever write part of a block, and so locking is on only while they do.
 */
#pragma once

#include <penstock/bdev_declaration.h>
#include <penstock/range_lock.h>

/* A channel's. None is MERGING while another is FORWARDING, or a write without a lock is out. */
enum write_mode {
	FORWARDING, /* whole blocks take no lock, and partial writes wait */
	LOCKING,    /* whole blocks take the lock, and partial writes still wait */
	MERGING,    /* both take the lock */
};

struct emulated_disk {
	struct declared_bdev declared;
	uint32_t block_size; /* the base's */
	struct range_lock *lock;
	struct emulation_channel *channels[REACTOR_MAX]; /* each is its reactor's */

	/* Atomic: requests for MERGING. The first posts the message, whose fiber serves them all.
	 */
	unsigned asks;
	struct message first_ask;

	/* The control thread's. */
	bool closing;
	struct condition changed; /* that is set, or `asks` is zero */
};

static inline struct emulated_disk *emulated_disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct emulated_disk, declared.bdev);
}

/* channel.c */
extern const struct bdev_ops emulation_ops;
unsigned emulation_piece_room(uint32_t block_size);
void emulation_set_mode_wait(struct emulated_disk *disk, enum write_mode mode);

/* Whether there has been a partial write, waiting or under way, since the last call. */
bool emulation_was_merging_wait(struct emulated_disk *disk);

/* modes.c */
void emulation_ask_to_merge(struct emulated_disk *disk); /* on a reactor */
int emulation_open_wait(struct bdev *bdev, struct error *err);
void emulation_close_wait(struct bdev *bdev);

/* rpc.c */
void emulation_describe(const struct bdev *bdev, json_t *specific);
