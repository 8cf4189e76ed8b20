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

/*
 * A take-over. The claim keeps its token and its term, and names both daemons from before the
 * commit until after it. So a third finds a holder for as long as either lives.
 */

/* In the predecessor. `heir` is NULL after a failure. The writing goes on in the background. */
void claim_name_heir(struct store_claim *claim, const struct claimant *heir);
int claim_await_names_wait(struct store_claim *claim, uint64_t timeout_us); /* or -ETIMEDOUT */
json_t *claim_save(const struct store_claim *claim);

/* For how long from now on the heir may use the base without a renewal of its own. */
uint64_t claim_lease_for_heir_us(const struct store_claim *claim);

/* In the successor. The first activates the base, and none but the last writes anything. */
int claim_inherit_wait(struct bdev_desc *base, const struct claim_options *options,
		       const json_t *state, struct store_claim **claim, struct error *err);
void claim_inherit_lease_wait(struct store_claim *claim, uint64_t until_ticks);
void claim_serve(struct store_claim *claim);

/* Every other request to the base has ended. */
void claim_release_wait(struct store_claim *claim);

/* For one that only reads: -EBUSY, with the holder's name, where the store may be in use. */
int claim_check_wait(struct bdev_desc *base, struct error *err);
