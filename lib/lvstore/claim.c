/*
 * Acquiring, renewing and releasing a claim, with plain reads and writes.
 *
 * A disk has no compare-and-swap, and a write may land long after the read that led to it. So the
 * claim has several copies, and everybody reads them all before writing one. A late write then
 * spoils one copy at most, and its sender sees the others and withdraws. That needs no clock.
 *
 * Only taking over from a holder that may be alive does. The holder may use the base for a lease
 * from the start of a renewal, if it still finds its claim afterwards; the taker first sees no
 * renewal for longer than that.
 */
#include "claim.h"

#include <penstock/bdev_module.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/take_over.h>
#include <string.h>

#define RENEWAL_US 1000000
#define LEASE_US 3000000
#define SILENCE_US 4000000
#define RETRY_US 50000

#define STOP_IT "stop that daemon, then call bdev_lvol_take_lvstore"

/* A taker writes this one last, so that it sees any renewal that comes before its first write. */
#define RENEWED_COPY (CLAIM_COPIES - 1)

struct store_claim {
	struct claim_block mine;
	struct claim_block seen[CLAIM_COPIES];	 /* by the last read */
	struct claim_block before[CLAIM_COPIES]; /* we began to write */
	struct claim_block outgoing;		 /* ours, with the name that a copy is to have */
	struct bdev_desc *base;
	struct claim_options options;
	struct list link;
	uint64_t lease_ticks;
	bool renewing, stopping, lost; /* the first: a fiber is keeping the copies up to date */
	struct claimant heir;	       /* its pid is 0 for none */
	unsigned names_wanted, names_tried; /* each counts the changes of holder and heir */
	bool names_are_written;
	struct condition changed;
};

static struct list claims = LIST_INIT(claims); /* this process's */

/* The copies. */

static uint32_t crc_of(const struct claim_block *block)
{
	return env_crc32c(0, &block->flags, sizeof(*block) - offsetof(struct claim_block, flags));
}

static void seal(struct claim_block *block)
{
	memcpy(block->magic, CLAIM_MAGIC, sizeof(block->magic));
	block->crc = crc_of(block);
}

static bool is_sound(const struct claim_block *block)
{
	return memcmp(block->magic, CLAIM_MAGIC, sizeof(block->magic)) == 0 &&
	       block->crc == crc_of(block) && block->term != UINT64_MAX;
}

static bool is_held(const struct claim_block *block)
{
	return is_sound(block) && block->flags & CLAIM_HELD;
}

static bool is_exclusive(const struct store_claim *claim)
{
	return claim->mine.flags & CLAIM_EXCLUSIVE;
}

static bool is_same(const void *block, const void *other, unsigned count)
{
	return memcmp(block, other, (size_t)count * META_BLOCK_SIZE) == 0;
}

static unsigned copies_of(const struct store_claim *claim, const struct claim_block *block)
{
	unsigned count = 0;

	for (unsigned i = 0; i < CLAIM_COPIES; i++)
		count += is_sound(&claim->seen[i]) &&
			 uuid_compare(claim->seen[i].token, block->token) == 0;
	return count;
}

static uint64_t highest_term(const struct store_claim *claim)
{
	uint64_t term = 0;

	for (unsigned i = 0; i < CLAIM_COPIES; i++)
		if (is_sound(&claim->seen[i]))
			term = MAX(term, claim->seen[i].term);
	return term;
}

static int read_copies_wait(struct store_claim *claim)
{
	memset(claim->seen, 0, sizeof(claim->seen)); /* some devices leave a read's buffer alone */
	return bdev_io_wait(claim->base, BDEV_READ, BDEV_IO_LESSEE, claim->seen, CLAIM_OFFSET,
			    sizeof(claim->seen));
}

static bool has_native_fua(const struct bdev *bdev)
{
	const struct bdev_desc *base = bdev_base(bdev, 0);

	return bdev->native_fua && (!base || has_native_fua(bdev_of(base)));
}

/*
 * Reads them all afterwards. A renewal need not be durable, and is not worth a flush. But one that
 * lies in a drive's cache would make every reset of the drive count as a loss of writes.
 */
static int write_copy_wait(struct store_claim *claim, unsigned index, struct claim_block *block)
{
	bool fua = claim->renewing && !is_exclusive(claim) && has_native_fua(bdev_of(claim->base));

	return bdev_io_wait(claim->base, BDEV_WRITE, BDEV_IO_LESSEE | (fua ? BDEV_IO_FUA : 0),
			    block, CLAIM_OFFSET + index * sizeof(*block), sizeof(*block))
		       ?: read_copies_wait(claim);
}

/* Other holders. */

static enum presence presence_of(const struct store_claim *claim, const struct claim_block *block)
{
	const struct claimant *self = &claim->mine.holder;
	const struct store_claim *other;

	/* It had the lock that we have. Or else this is a copy of its store, which it never uses.
	 */
	if (!is_held(block) || block->flags & claim->mine.flags & CLAIM_EXCLUSIVE)
		return PRESENCE_GONE;
	if (memcmp(&block->holder, self, sizeof(*self)) != 0)
		return claimant_presence(&block->holder, self);
	list_for_each(other, &claims, link)
		if (other != claim && uuid_compare(other->mine.token, block->token) == 0)
			return PRESENCE_RUNNING;
	return PRESENCE_GONE;
}

/* Whether we may have the store once that holder has not renewed its claim for long enough. */
static bool silence_will_do(const struct store_claim *claim, const struct claim_block *block,
			    enum presence presence)
{
	if (block->flags & CLAIM_EXCLUSIVE)
		return claim->options.take && presence != PRESENCE_RUNNING;
	return claim->options.take || presence == PRESENCE_UNSEEN;
}

struct rival {
	const struct claim_block *block; /* NULL where there is none */
	enum presence presence;
	bool silence_will_do;
};

/* The one that stands most in our way. */
static struct rival find_rival(const struct store_claim *claim)
{
	struct rival rival = {.silence_will_do = true};

	for (unsigned i = 0; i < CLAIM_COPIES && rival.silence_will_do; i++) {
		const struct claim_block *block = &claim->seen[i];
		enum presence presence = presence_of(claim, block);

		if (presence != PRESENCE_GONE)
			rival = (struct rival){block, presence,
					       silence_will_do(claim, block, presence)};
	}
	return rival;
}

static int name_holder(const struct claim_block *block, const char *advice, struct error *err)
{
	const char *name = block->holder.host_name;
	json_auto_t *text = json_stringn(name, strnlen(name, sizeof(block->holder.host_name)));

	return error_set(err, -EBUSY, "the store is in use by process %u on host '%s'; %s",
			 block->holder.pid, json_string_value(text) ?: "?", advice);
}

static int refuse(const struct rival *rival, bool alive, struct error *err)
{
	return name_holder(
		rival->block,
		alive || rival->presence == PRESENCE_RUNNING
			? STOP_IT
			: "once that daemon has stopped or its host has died, call bdev_lvol_take_lvstore",
		err);
}

static int look_for_holder_wait(struct store_claim *claim, const char *advice, struct error *err)
{
	const struct claim_block *holder =
		read_copies_wait(claim) == 0 ? find_rival(claim).block : NULL;

	return holder ? name_holder(holder, advice, err) : 0;
}

/* Acquiring. */

static void withdraw_wait(struct store_claim *claim)
{
	for (unsigned i = 0; i < CLAIM_COPIES; i++)
		if (is_same(&claim->seen[i], &claim->mine, 1) &&
		    write_copy_wait(claim, i, &claim->before[i]) < 0)
			return;
}

/* The first `written` copies are ours, and nobody has touched the rest. */
static bool is_undisturbed(const struct store_claim *claim, unsigned written)
{
	for (unsigned i = 0; i < CLAIM_COPIES; i++)
		if (!is_same(&claim->seen[i], i < written ? &claim->mine : &claim->before[i], 1))
			return false;
	return true;
}

/* -EAGAIN where somebody else has written meanwhile. */
static int write_claim_wait(struct store_claim *claim)
{
	int rc = 0;

	memcpy(claim->before, claim->seen, sizeof(claim->before));
	claim->mine.term = highest_term(claim) + 1;
	seal(&claim->mine);
	for (unsigned i = 0; i < CLAIM_COPIES && rc == 0; i++) {
		claim->lease_ticks = env_ticks() + env_ticks_from_us(LEASE_US);
		rc = write_copy_wait(claim, i, &claim->mine);
		/* Its lock will do for a base that keeps no claim: a full file system, say. */
		if (is_exclusive(claim) && (rc < 0 || is_undisturbed(claim, 0)))
			return 0;
		if (rc == 0 && !is_undisturbed(claim, i + 1))
			rc = -EAGAIN;
	}
	if (rc == -EAGAIN)
		withdraw_wait(claim);
	return rc;
}

/* Of a random length, so that two who have both withdrawn do not meet again. */
static void back_off_wait(void)
{
	uuid_t random;

	uuid_generate_random(random);
	fiber_sleep_wait(RETRY_US + RETRY_US * random[0] / UINT8_MAX);
}

/*
 * The base is activated only once we may have the store, since that can fence the holder. One on
 * this host may be about to stop, and one that lacks some copies about to withdraw.
 */
static int contend_wait(struct store_claim *claim, struct error *err)
{
	int rc = read_copies_wait(claim);
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(SILENCE_US);
	bool silent = true;

	while (rc == 0) {
		struct rival rival = find_rival(claim);
		bool late = env_ticks() > deadline_ticks;

		if (!rival.block || (late && silent && rival.silence_will_do)) {
			if ((rc = bdev_activate_wait(claim->base, err)) < 0)
				return rc;
			if ((rc = write_claim_wait(claim)) != -EAGAIN)
				break;
			if (late && !rival.block)
				return error_set(
					err, -EBUSY,
					"it does not keep what is written to it; stop whatever else writes there");
			silent = false;
		} else if (late ||
			   (rival.presence == PRESENCE_ELSEWHERE && !rival.silence_will_do &&
			    copies_of(claim, rival.block) == CLAIM_COPIES)) {
			return refuse(&rival, !silent, err);
		}
		memcpy(claim->before, claim->seen, sizeof(claim->before));
		back_off_wait();
		rc = read_copies_wait(claim);
		silent &= is_same(claim->seen, claim->before, CLAIM_COPIES);
	}
	return rc < 0 ? error_set(err, rc, "the store cannot be claimed: %s; repair the bdev",
				  strerror(-rc))
		      : 0;
}

/* Renewing. */

/* -ESTALE where another daemon has taken the store. */
static int check_still_ours(const struct store_claim *claim)
{
	return highest_term(claim) > claim->mine.term || !copies_of(claim, &claim->mine) ? -ESTALE
											 : 0;
}

/*
 * The heir gets neither the first copy, which a taker overwrites before it looks again, nor the one
 * that is renewed.
 */
static const struct claimant *holder_for(const struct store_claim *claim, unsigned index)
{
	return claim->heir.pid && index && index != RENEWED_COPY ? &claim->heir
								 : &claim->mine.holder;
}

static bool is_outdated(const struct store_claim *claim, unsigned index)
{
	const struct claim_block *block = &claim->seen[index];

	return !is_sound(block) || uuid_compare(block->token, claim->mine.token) != 0 ||
	       memcmp(&block->holder, holder_for(claim, index), sizeof(block->holder)) != 0;
}

/* Writes the copies that late writes have spoiled, or that have the wrong name, too. */
static int write_again_wait(struct store_claim *claim, unsigned first)
{
	unsigned names = claim->names_wanted;
	int rc = read_copies_wait(claim) ?: check_still_ours(claim);

	for (unsigned i = 0; i < CLAIM_COPIES && rc == 0; i++) {
		if (i < first && !is_outdated(claim, i))
			continue;
		claim->outgoing = claim->mine;
		claim->outgoing.holder = *holder_for(claim, i);
		seal(&claim->outgoing);
		rc = write_copy_wait(claim, i, &claim->outgoing) ?: check_still_ours(claim);
	}
	if (claim->names_tried != names || rc == 0)
		claim->names_are_written = rc == 0;
	claim->names_tried = names;
	condition_broadcast(&claim->changed);
	return rc;
}

static bool names_are_due(const struct store_claim *claim)
{
	return claim->names_tried != claim->names_wanted;
}

/* Returns for how long to pause. */
static uint64_t renew_wait(struct store_claim *claim)
{
	uint64_t start_ticks = env_ticks();

	claim->mine.renewals++;

	int rc = write_again_wait(claim, RENEWED_COPY);
	uint64_t took_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;

	claim->lost = rc == -ESTALE;
	if (rc == 0)
		claim->lease_ticks = start_ticks + env_ticks_from_us(LEASE_US);
	if (claim->lost && claim->options.lost)
		claim->options.lost(claim->options.arg);
	bdev_lease_wait(claim->base,
			(struct bdev_lease){claim->lost ? start_ticks : claim->lease_ticks,
					    .fails = rc < 0});
	return rc < 0 || took_us > RENEWAL_US ? RETRY_US : RENEWAL_US - took_us;
}

/* A claim on a base with a lock is not renewed, so there this ends once the names are written. */
static void keep_wait(void *arg)
{
	struct store_claim *claim = arg;

	while (is_exclusive(claim) && names_are_due(claim) && !claim->stopping)
		write_again_wait(claim, CLAIM_COPIES);
	for (uint64_t pause_us = RENEWAL_US;
	     !is_exclusive(claim) && !claim->lost && !claim->stopping;) {
		if (names_are_due(claim) || condition_wait(&claim->changed, pause_us) == -ETIMEDOUT)
			pause_us = renew_wait(claim);
	}
	claim->renewing = false;
	condition_broadcast(&claim->changed);
}

static bool start_keeping(struct store_claim *claim)
{
	if (!claim->renewing)
		claim->renewing = fiber_spawn(keep_wait, claim) == 0;
	return claim->renewing;
}

/* The life of a claim. */

static struct store_claim *new_claim(struct bdev_desc *base)
{
	struct store_claim *claim = zalloc(sizeof(*claim));

	claim->base = base;
	claim->mine.flags = CLAIM_HELD;
	uuid_generate_random(claim->mine.token);
	claimant_identify_self(&claim->mine.holder);
	list_append(&claims, &claim->link);
	return claim;
}

static void free_claim(struct store_claim *claim)
{
	list_remove(&claim->link);
	free(claim);
}

int claim_acquire_wait(struct bdev_desc *base, const struct claim_options *options,
		       struct store_claim **result, struct error *err)
{
	struct store_claim *claim = new_claim(base);
	bool exclusive = bdev_of(base)->exclusive;
	int rc = exclusive ? bdev_activate_wait(base, err) : 0;

	if (rc == -EBUSY)
		look_for_holder_wait(claim, STOP_IT, err);
	claim->options = *options;
	claim->mine.flags |= exclusive ? CLAIM_EXCLUSIVE : 0;
	if (rc < 0 || (rc = contend_wait(claim, err)) < 0) {
		free_claim(claim);
		return rc;
	}
	if (!exclusive) {
		bdev_lease_wait(base, (struct bdev_lease){.until_ticks = claim->lease_ticks});
		if (!start_keeping(claim)) {
			claim_release_wait(claim);
			return error_set(err, -ENOMEM, "there is no memory to keep its claim");
		}
	}
	*result = claim;
	return 0;
}

void claim_release_wait(struct store_claim *claim)
{
	claim->stopping = true;
	condition_broadcast(&claim->changed);
	while (claim->renewing)
		condition_wait(&claim->changed, WAIT_FOREVER);
	bdev_lease_wait(claim->base, (struct bdev_lease){0});
	claim->mine.flags &= ~CLAIM_HELD;

	int rc = claim->lost ? -ESTALE : write_again_wait(claim, 0);

	if (rc != -ESTALE && !is_exclusive(claim) &&
	    (rc < 0 || bdev_io_wait(claim->base, BDEV_FLUSH, 0, NULL, 0, 0) < 0))
		log_warning(
			"the volume store on bdev %s cannot be marked as free; another host will need bdev_lvol_take_lvstore",
			bdev_of(claim->base)->name);
	free_claim(claim);
}

int claim_check_wait(struct bdev_desc *base, struct error *err)
{
	struct store_claim *claim = new_claim(base);
	int rc = look_for_holder_wait(claim, "unless this is a copy, it may change as it is read",
				      err);

	free_claim(claim);
	return rc;
}

/* A take-over. */

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("flags", struct claim_block, flags),
	TAKE_OVER_FIELD("term", struct claim_block, term),
	TAKE_OVER_FIELD("renewals", struct claim_block, renewals),
	TAKE_OVER_FIELD("token", struct claim_block, token),
	{0},
};

static bool write_names_soon(struct store_claim *claim)
{
	claim->names_wanted++;
	claim->names_are_written = false;
	condition_broadcast(&claim->changed);
	return start_keeping(claim);
}

void claim_name_heir(struct store_claim *claim, const struct claimant *heir)
{
	if (!heir && !claim->heir.pid)
		return;
	claim->heir = heir ? *heir : (struct claimant){0};
	write_names_soon(claim);
}

int claim_await_names_wait(struct store_claim *claim, uint64_t timeout_us)
{
	int rc = 0;

	while (rc == 0 && claim->renewing && names_are_due(claim))
		rc = condition_wait(&claim->changed, timeout_us);
	return rc;
}

json_t *claim_save(const struct store_claim *claim)
{
	return take_over_save_fields(fields, &claim->mine, json_object());
}

/* Where the base did not take the heir's name, the heir must look at the claim before it begins. */
uint64_t claim_lease_for_heir_us(const struct store_claim *claim)
{
	uint64_t now_ticks = env_ticks();

	if (!claim->heir.pid || names_are_due(claim) || !claim->names_are_written ||
	    now_ticks > claim->lease_ticks)
		return 0;
	return env_ticks_to_ns(claim->lease_ticks - now_ticks) / 1000;
}

int claim_inherit_wait(struct bdev_desc *base, const struct claim_options *options,
		       const json_t *state, struct store_claim **result, struct error *err)
{
	int rc = bdev_activate_wait(base, err);

	if (rc < 0)
		return rc;
	*result = new_claim(base);
	(*result)->options = *options;
	take_over_adopt_fields(fields, &(*result)->mine, state);
	return 0;
}

void claim_inherit_lease_wait(struct store_claim *claim, uint64_t until_ticks)
{
	if (is_exclusive(claim))
		return;
	claim->lease_ticks = until_ticks;
	bdev_lease_wait(claim->base, (struct bdev_lease){.until_ticks = until_ticks});
}

void claim_serve(struct store_claim *claim)
{
	if (!write_names_soon(claim))
		log_error("there is no memory to keep the claim on bdev %s; restart the daemon",
			  bdev_of(claim->base)->name);
}
