/*
 * What every unit test uses, on top of CUnit.
 *
 *	TEST(sums_add_up)
 *	{
 *		CHECK_EQ(1 + 1, 2);
 *	}
 *
 * Each test has a process of its own, so a crash, a hang or a leak fails that test alone. There it
 * is the first fiber of a control thread, with reactors running on up to two cores. Its
 * current folder is an empty one, which is removed afterwards.
 *
 * `test_x NAME...` runs only those tests; a single one stays in the first process, for a debugger.
 * PENSTOCK_TEST_SEED=N replaces the fixed seed.
 */
#pragma once

#include <penstock/control.h>

struct test {
	const char *name;
	void (*run)(void);
	struct list link;
};

void test_register(struct test *test);

#define TEST(title)                                                    \
	static void test_##title(void);                                \
	static CONSTRUCTOR void register_##title(void)                 \
	{                                                              \
		static struct test test = {#title, test_##title, {0}}; \
		test_register(&test);                                  \
	}                                                              \
	static void test_##title(void)

/* Checks work on any thread or fiber, and the first that fails ends the test. */
_Noreturn void test_fail(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
void test_check_equal(const char *file, int line, const char *text, int64_t got, int64_t wanted);
void test_check_text(const char *file, int line, const char *got, const char *wanted, bool whole);
void test_check_bytes(const char *file, int line, const void *got, const void *wanted, size_t size);

#define FAIL(...) test_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define CHECK_EQ(got, wanted) test_check_equal(__FILE__, __LINE__, #got, got, wanted)
#define CHECK_TEXT(got, wanted) test_check_text(__FILE__, __LINE__, got, wanted, true)
#define CHECK_CONTAINS(got, part) test_check_text(__FILE__, __LINE__, got, part, false)
#define CHECK_BYTES(got, wanted, size) test_check_bytes(__FILE__, __LINE__, got, wanted, size)

/* Long enough for anything, on a loaded machine. */
#define TEST_PATIENCE_US UINT64_C(30000000)

/* Lets other fibers and threads run until the condition holds. */
#define WAIT_UNTIL(condition)                                                  \
	do {                                                                   \
		for (uint64_t slept_us_ = 0; !(condition); slept_us_ += 200) { \
			if (slept_us_ > TEST_PATIENCE_US)                      \
				FAIL("never came true: %s", #condition);       \
			fiber_sleep_wait(200);                                 \
		}                                                              \
	} while (0)

/* fiber_spawn(), checked. */
void test_spawn(void (*run)(void *arg), void *arg);

/* One sequence, from any thread, which starts afresh in each test. */
uint64_t random_u64(void);
uint64_t random_below(uint64_t bound);
uint64_t random_between(uint64_t lowest, uint64_t highest);
bool random_one_in(uint64_t n);
void random_fill(void *data, size_t size);
void random_seed(uint64_t seed);
