/*
 * A daemon's claim on a store, which keeps other daemons from writing to it. It lies on the base,
 * since that is all that two hosts have in common. doc/lvol-format.md has the rules.
 */
#pragma once

#include "format.h"

#include <penstock/claimant.h>

#define CLAIM_OFFSET (32 * KiB)
#define CLAIM_COPIES 4
#define CLAIM_MAGIC "PENCLAIM"

enum claim_flags {
	CLAIM_HELD = 1,
	CLAIM_EXCLUSIVE = 2, /* the holder's base locks others out, so it does not renew */
};

struct claim_block {
	char magic[8];
	uint32_t crc; /* of the rest of the block */
	uint32_t flags;
	uint64_t term; /* higher than that of every claim that the holder found */
	uint64_t renewals;
	uuid_t token; /* random */
	struct claimant holder;
	char unused[3928];
};

_Static_assert(sizeof(struct claim_block) == META_BLOCK_SIZE, "on disk");

struct store_claim;

struct claim_options {
	bool take; /* also from a holder that is not known to be gone, if it has fallen silent */
	/* Another daemon has taken the store, and every request to the base fails. May be NULL. */
	void (*lost)(void *arg);
	void *arg;
};

/* Activates the base too. -EBUSY, with the holder's name, where the store is in use. */
int claim_acquire_wait(struct bdev_desc *base, const struct claim_options *options,
		       struct store_claim **claim, struct error *err);

/* Every other request to the base has ended. */
void claim_release_wait(struct store_claim *claim);

/* For one that only reads: -EBUSY, with the holder's name, where the store may be in use. */
int claim_check_wait(struct bdev_desc *base, struct error *err);
