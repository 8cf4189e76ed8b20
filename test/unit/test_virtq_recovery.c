/*
 * Taking over a ring after a crash at any store.
 *
 * While the device runs, at most one page of the ring and the records is writable. Each store to
 * another page faults, and a fault that the seed chooses is the crash. Every area lies across a
 * page boundary at a random place, so the crash can come between nearly any two stores.
 */
#include "models/ring_driver.h"
#include "support/test.h"

#include <limits.h>
#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Present under the leak checker. A process that is killed frees nothing. */
__attribute__((weak)) void __lsan_disable(void);
__attribute__((weak)) void __lsan_enable(void);

enum phase { STARTING, FETCHING, COMPLETING, PUBLISHING, REWINDING, PHASE_COUNT };

static struct driver *driver;
static struct virtq queue;
static struct virtq_request *held[VIRTQ_MAX_SIZE];
static unsigned held_count;
static uint64_t next_serial; /* no request before this one is fetched again by this device */
static bool running, puts_back;

static sigjmp_buf crash;
static volatile unsigned faults_left;
static volatile enum phase phase;
static unsigned crashes[PHASE_COUNT];

static void protect(int access)
{
	CHECK_EQ(mprotect(driver->shared, driver->shared_size, access), 0);
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	size_t offset = (char *)info->si_addr - driver->shared, page = getpagesize();

	(void)signal, (void)context;
	CHECK(offset < driver->shared_size);
	if (!faults_left--)
		siglongjmp(crash, 1);
	protect(PROT_READ);
	mprotect(driver->shared + round_down(offset, page), page, PROT_READ | PROT_WRITE);
}

/* The next device may get the base alone. */
static void put_back_and_perhaps_stop(void)
{
	bool stops = random_one_in(2);

	for (unsigned keep = stops ? 0 : random_below(held_count + 1); held_count > keep;)
		virtq_put_back(&queue, held[--held_count]);
	if (!stops)
		return;
	phase = REWINDING;
	virtq_rewind(&queue);
	driver->options.base = virtq_base(&queue);
	virtq_retire_records(&queue);
	virtq_stop(&queue);
	running = false;
}

static void step_device(void)
{
	unsigned count;

	if (!running) {
		phase = STARTING;
		next_serial = held_count = 0;
		driver_start_device(driver, &queue);
		running = true;
	}
	phase = FETCHING;
	count = virtq_fetch(&queue, held + held_count, random_between(1, VIRTQ_BATCH));
	CHECK(!queue.fault);
	while (count--) {
		uint64_t serial = driver_check_request(driver, held[held_count++])->serial;

		CHECK(serial >= next_serial || puts_back);
		next_serial = serial + 1;
	}
	phase = COMPLETING;
	for (count = random_between(0, held_count); count; count--) {
		struct virtq_request **chosen = &held[random_below(held_count)];

		virtq_complete(&queue, *chosen, (*chosen)->writable_bytes);
		*chosen = held[--held_count];
	}
	phase = PUBLISHING;
	virtq_publish(&queue);
	if (puts_back && random_one_in(4))
		put_back_and_perhaps_stop();
}

static void kill_device(void)
{
	virtq_stop(&queue);
	running = false;
}

static void step_device_or_crash(void)
{
	faults_left = random_below(random_one_in(2) ? 8 : 40);
	if (__lsan_disable)
		__lsan_disable();
	protect(PROT_READ);
	if (sigsetjmp(crash, 1)) {
		crashes[phase]++;
		kill_device();
	} else {
		step_device();
	}
	protect(PROT_READ | PROT_WRITE);
	if (__lsan_enable)
		__lsan_enable();
}

/* A store that spans two pages could never go ahead with only one of them writable. */
static void create_driver(bool packed)
{
	driver = driver_create_random(packed);
	while ((uintptr_t)driver->options.records % 16 ||
	       (!packed && (uintptr_t)driver->areas.device % 8 != 4)) {
		driver_destroy_wait(driver);
		driver = driver_create_random(packed);
	}
}

/* The driver fails the test where a request is used twice, or fetched after it was used. */
static void finish_wait(void)
{
	for (int step = 0; driver->reaped < driver->offered; step++) {
		if (step == 10000)
			FAIL("%d requests were lost", (int)(driver->offered - driver->reaped));
		step_device();
		driver_reap(driver, UINT_MAX);
	}
	step_device();
	CHECK_EQ(held_count + driver_reap(driver, UINT_MAX), 0);
	kill_device();
	driver_destroy_wait(driver);
}

static void crash_at_random(bool packed, int rounds)
{
	struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};

	CHECK_EQ(sigaction(SIGSEGV, &action, NULL), 0);
	for (int round = 0; round < rounds; round++) {
		create_driver(packed);
		for (int step = 0; step < 150; step++) {
			for (uint64_t n = random_below(8); n && driver_offer_random(driver); n--)
				;
			if (random_one_in(3))
				step_device();
			else
				step_device_or_crash();
			/* The guest outlives the device, and goes on using the ring. */
			if (!random_one_in(4))
				driver_reap(driver, random_below(20));
		}
		finish_wait();
	}
	for (enum phase each = 0; each < PHASE_COUNT; each++)
		CHECK(crashes[each] > 0 || (each == REWINDING && !puts_back));
}

TEST(split_requests_complete_exactly_once_across_crashes)
{
	crash_at_random(false, 100);
}

TEST(packed_requests_complete_exactly_once_across_crashes)
{
	crash_at_random(true, 100);
}

TEST(requests_that_are_put_back_complete_exactly_once)
{
	puts_back = true;
	crash_at_random(false, 30);
	crash_at_random(true, 30);
	puts_back = false;
}

static void leave_requests_in_flight(bool packed)
{
	driver = driver_create(16, packed, true, random_below(40));
	driver_start_device(driver, &queue);
	while (driver_offer_random(driver))
		;
	CHECK(virtq_fetch(&queue, held, VIRTQ_BATCH) > 0);
	virtq_stop(&queue);
}

TEST(records_stay_until_their_requests_are_fetched_again)
{
	for (int packed = 0; packed < 2; packed++) {
		leave_requests_in_flight(packed);
		driver_start_device(driver, &queue);
		CHECK(virtq_enable_kicks(&queue));
		driver->options.base = virtq_base(&queue);
		virtq_retire_records(&queue);
		virtq_stop(&queue);
		finish_wait();
	}
}

TEST(damaged_records_are_refused_or_stay_within_the_ring)
{
	unsigned refused = 0;

	for (int round = 0; round < 600; round++) {
		struct error err;
		unsigned count;

		leave_requests_in_flight(round % 2);
		for (int i = 0; i < 12; i++)
			random_fill((char *)driver->options.records +
					    random_below(virtq_records_size(16)),
				    1);
		if (virtq_start(&queue, &driver->options, driver->areas, &err)) {
			CHECK_CONTAINS(err.message, "records are damaged");
			refused++;
		} else {
			held_count = 0;
			while ((count = virtq_fetch(&queue, held + held_count, VIRTQ_BATCH)))
				held_count += count;
			CHECK(held_count <= 16);
			while (held_count)
				virtq_complete(&queue, held[--held_count], 0);
			virtq_publish(&queue);
			virtq_stop(&queue);
		}
		driver_destroy_wait(driver);
	}
	CHECK(refused > 0);
}
