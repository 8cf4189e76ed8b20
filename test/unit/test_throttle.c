/* The arithmetic of rate limits, in made-up time, where it can be checked from both sides. */
#include "support/test.h"

#include <math.h>
#include <penstock/env.h>
#include <penstock/throttle.h>

#define SLICE_US 1000
#define SLACK_US 10000
#define RUN_US 5000000
#define EPOCH_TICKS (UINT64_C(1) << 50)

/* Always has a request, and offers it up to 300 microseconds late. */
struct spender {
	struct throttle_account account;
	uint64_t bytes, next_ticks, count;
};

static void run(struct spender *spenders, size_t count)
{
	uint64_t end_ticks = env_ticks_from_us(RUN_US);

	for (;;) {
		struct spender *next = spenders;

		for (size_t i = 1; i < count; i++)
			if (spenders[i].next_ticks < next->next_ticks)
				next = &spenders[i];
		if (next->next_ticks >= end_ticks)
			return;
		if (throttle_admit(&next->account, next->bytes, EPOCH_TICKS + next->next_ticks))
			next->count++;
		else
			next->next_ticks = next->account.ready_ticks - EPOCH_TICKS +
					   env_ticks_from_us(random_below(300));
	}
}

static void check_rate(uint64_t units, uint64_t rate, double tolerance)
{
	double got = (double)units * 1e6 / RUN_US;

	if (fabs(got / (double)rate - 1) > tolerance)
		FAIL("%.1f a second, not %.0f", got, (double)rate);
}

TEST(reactors_share_a_rate_exactly_and_evenly)
{
	static const uint64_t rates[] = {999, 1500, 25000, 333333};

	for (size_t i = 0; i < ARRAY_SIZE(rates); i++) {
		for (size_t count = 1; count <= 4; count *= 2) {
			struct spender spenders[4] = {0};
			struct throttle_bucket bucket;
			uint64_t total = 0;

			throttle_bucket_init(&bucket, rates[i], SLICE_US, SLACK_US);
			for (size_t j = 0; j < count; j++)
				throttle_account_add(&spenders[j].account, &bucket, false);
			run(spenders, count);
			for (size_t j = 0; j < count; j++) {
				check_rate(spenders[j].count * count, rates[i], 0.02);
				total += spenders[j].count;
			}
			check_rate(total, rates[i], 0.003);
		}
	}
}

TEST(the_tightest_limit_binds_and_leaves_the_rest_to_others)
{
	struct spender spenders[] = {{.bytes = 4 * KiB}, {.bytes = MiB}};
	struct throttle_bucket own, shared;

	throttle_bucket_init(&own, 50, SLICE_US, SLACK_US);
	throttle_bucket_init(&shared, 200 * MiB, SLICE_US, SLACK_US);
	throttle_account_add(&spenders[0].account, &shared, true);
	throttle_account_add(&spenders[1].account, &own, false);
	throttle_account_add(&spenders[1].account, &shared, true);
	run(spenders, 2);
	check_rate(spenders[1].count, 50, 0.01);
	check_rate(spenders[0].count * 4 * KiB, 150 * MiB, 0.01);
}

static unsigned admit_all(struct throttle_account *account, uint64_t at_ms)
{
	unsigned count = 0;

	while (throttle_admit(account, 0, EPOCH_TICKS + env_ticks_from_us(at_ms * 1000)))
		count++;
	return count;
}

TEST(credit_is_saved_up_to_the_burst_and_debt_is_paid_back)
{
	struct throttle_account account = {0};
	struct throttle_bucket bucket;

	throttle_bucket_init(&bucket, 10, SLICE_US, 2050000);
	throttle_account_add(&account, &bucket, false);
	CHECK_EQ(admit_all(&account, 0), 21);
	CHECK_EQ(admit_all(&account, 1000), 10);
	CHECK_EQ(admit_all(&account, 60000), 22); /* with the one that was reserved before */
	for (int i = 0; i < 30; i++)
		throttle_overdraw(&account, 0, EPOCH_TICKS + env_ticks_from_us(60000000));
	CHECK_EQ(admit_all(&account, 63000), 0);
	CHECK_EQ(admit_all(&account, 64000), 10);
}

TEST(no_debt_wraps_around_into_credit)
{
	struct throttle_account account = {0};
	struct throttle_bucket bucket;

	throttle_bucket_init(&bucket, 1, SLICE_US, SLACK_US);
	throttle_account_add(&account, &bucket, true);
	for (int i = 0; i < 100; i++) {
		throttle_overdraw(&account, INT64_MAX, EPOCH_TICKS);
		CHECK(!throttle_admit(&account, 1, EPOCH_TICKS));
		CHECK(bucket.next_ticks > EPOCH_TICKS);
	}
}
