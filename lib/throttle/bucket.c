/* The arithmetic of rate limits. The caller tells the time, so that tests can make it up. */
#include <penstock/env.h>
#include <penstock/throttle.h>

/* Keeps sums of times far from overflow, whatever the rate and the request. */
#define LATEST_TICKS (UINT64_C(1) << 62)

void throttle_bucket_init(struct throttle_bucket *bucket, uint64_t rate, uint64_t slice_us,
			  uint64_t burst_us)
{
	*bucket = (struct throttle_bucket){
		.burst_ticks = env_ticks_from_us(burst_us),
		.slice = (uint64_t)((double)rate * (double)slice_us / 1e6),
		.ticks_per_unit = (double)env_ticks_per_second() / (double)rate,
	};
}

/* Returns the time from which the units may be spent. */
static uint64_t reserve(struct throttle_bucket *bucket, uint64_t units, uint64_t now_ticks)
{
	double exact_ticks = (double)units * bucket->ticks_per_unit;
	uint64_t ticks = (uint64_t)MIN(exact_ticks, (double)LATEST_TICKS);
	uint64_t oldest = now_ticks - MIN(bucket->burst_ticks, now_ticks);
	uint64_t next = load_once(bucket->next_ticks), start;

	do
		start = MAX(next, oldest);
	while (!__atomic_compare_exchange_n(&bucket->next_ticks, &next,
					    MIN(start + ticks, LATEST_TICKS), true,
					    __ATOMIC_RELAXED, __ATOMIC_RELAXED));
	return start;
}

void throttle_account_add(struct throttle_account *account, struct throttle_bucket *bucket,
			  bool counts_bytes)
{
	assert(account->count < THROTTLE_MAX_BUCKETS);
	account->credits[account->count++] =
		(struct throttle_credit){.bucket = bucket, .counts_bytes = counts_bytes};
}

static uint64_t price(const struct throttle_credit *credit, uint64_t bytes)
{
	return credit->counts_bytes ? bytes : 1;
}

static void top_up(struct throttle_account *account, uint64_t bytes, uint64_t now_ticks)
{
	for (unsigned i = 0; i < account->count; i++) {
		struct throttle_credit *credit = &account->credits[i];

		if (likely(credit->units >= price(credit, bytes)))
			continue;

		uint64_t units = MAX(price(credit, bytes) - credit->units, credit->bucket->slice);
		uint64_t start = reserve(credit->bucket, units, now_ticks);

		credit->units += units;
		account->ready_ticks = MAX(account->ready_ticks, start);
	}
}

static void spend(struct throttle_account *account, uint64_t bytes)
{
	for (unsigned i = 0; i < account->count; i++)
		account->credits[i].units -= price(&account->credits[i], bytes);
}

bool throttle_admit(struct throttle_account *account, uint64_t bytes, uint64_t now_ticks)
{
	top_up(account, bytes, now_ticks);
	if (now_ticks < account->ready_ticks)
		return false;
	spend(account, bytes);
	return true;
}

void throttle_overdraw(struct throttle_account *account, uint64_t bytes, uint64_t now_ticks)
{
	top_up(account, bytes, now_ticks);
	spend(account, bytes);
}

uint64_t throttle_bytes_within(const struct throttle_account *account, uint64_t us)
{
	double ticks = (double)env_ticks_from_us(us), bytes = (double)LATEST_TICKS;

	for (unsigned i = 0; i < account->count; i++)
		if (account->credits[i].counts_bytes)
			bytes = MIN(bytes, ticks / account->credits[i].bucket->ticks_per_unit);
	return (uint64_t)bytes;
}
