/* Sets of cores, threads, the clock, large mappings and CRC-32C. */
#include "support/test.h"

#include <penstock/env.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

TEST(cores_parse_as_masks_and_lists)
{
	static const char *const cases[][2] = {
		{"0x5", "5"},	  {"5", "5"},
		{"0XaF", "af"},	  {"0x0010", "10"},
		{"[0,2-3]", "d"}, {"[ 1 , 4 - 5 ]", "32"},
		{"[3,3]", "8"},	  {"[64]", "10000000000000000"},
	};
	char mask[ENV_MASK_SIZE];
	cpu_set_t cores;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CHECK_EQ(env_parse_cores(cases[i][0], &cores, NULL), 0);
		env_format_cores(&cores, mask);
		CHECK_TEXT(mask, cases[i][1]);
	}
}

TEST(bad_cores_are_refused_by_name)
{
	static const char *const cases[] = {
		"",
		"0x",
		"0",
		"0x0",
		"[]",
		"[",
		"[1",
		"[1,]",
		"[,1]",
		"[3-1]",
		"[1-]",
		"[-1]",
		"[1]x",
		"0x1g",
		"-1",
		"[1024]",
		"[0-99999999999999999999]",
	};
	struct error err;
	cpu_set_t cores;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO_FREE char *quoted = string_printf("'%s'", cases[i]);

		CHECK_EQ(env_parse_cores(cases[i], &cores, &err), -EINVAL);
		CHECK_CONTAINS(err.message, quoted);
	}
}

TEST(any_set_of_cores_survives_formatting)
{
	for (int round = 0; round < 200; round++) {
		char mask[ENV_MASK_SIZE];
		cpu_set_t cores, parsed;

		CPU_ZERO(&cores);
		for (uint64_t i = random_between(1, 300); i; i--) {
			unsigned core = random_below(CPU_SETSIZE);

			CPU_SET(core, &cores);
		}
		env_format_cores(&cores, mask);
		CHECK_EQ(env_parse_cores(mask, &parsed, NULL), 0);
		CHECK(CPU_EQUAL(&cores, &parsed));
	}
}

TEST(the_eal_leaves_our_affinity_alone)
{
	cpu_set_t ours, parents;

	CHECK_EQ(sched_getaffinity(0, sizeof(ours), &ours), 0);
	CHECK_EQ(sched_getaffinity(getppid(), sizeof(parents), &parents), 0);
	CHECK(CPU_EQUAL(&ours, &parents));
}

static void check_thread(void *core)
{
	sigset_t blocked;
	cpu_set_t cores;

	CHECK_EQ(sched_getaffinity(0, sizeof(cores), &cores), 0);
	CHECK(CPU_COUNT(&cores) == 1 && CPU_ISSET(*(unsigned *)core, &cores));
	pthread_sigmask(SIG_BLOCK, NULL, &blocked);
	CHECK(sigismember(&blocked, SIGTERM) && !sigismember(&blocked, SIGBUS));
	*(unsigned *)core = CPU_SETSIZE;
}

TEST(a_thread_is_pinned_and_takes_only_faults)
{
	unsigned core = reactor_core(reactor_at(0));
	struct error err;
	pthread_t thread;

	CHECK_EQ(env_thread_start(&thread, core, "a name too long to keep", check_thread, &core,
				  &err),
		 0);
	pthread_join(thread, NULL);
	CHECK_EQ(core, CPU_SETSIZE);
	CHECK_EQ(env_thread_start(&thread, CPU_SETSIZE - 1, "x", check_thread, &core, &err),
		 -EINVAL);
	CHECK_CONTAINS(err.message, "core 1023");
}

TEST(ticks_convert_without_overflow)
{
	uint64_t rate = env_ticks_per_second(), year_s = 365 * 86400;

	CHECK_EQ(env_ticks_from_us(year_s * 1000000), year_s * rate);
	CHECK_EQ(env_ticks_to_ns(year_s * rate), year_s * 1000000000);
	CHECK_EQ(env_ticks_from_us(UINT64_MAX - 1), UINT64_MAX);
}

TEST(a_mapping_is_resident_and_zeroed)
{
	static const size_t sizes[] = {1, 4097, 2 * MiB, 9 * MiB + 1};

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		size_t pages = div_round_up(sizes[i], getpagesize());
		AUTO_FREE unsigned char *resident = zalloc(pages);
		AUTO_FREE char *zeros = zalloc(sizes[i]);
		char *memory = env_map(sizes[i], env_core_node(reactor_core(reactor_at(0))));

		CHECK(memory);
		CHECK_EQ(mincore(memory, sizes[i], resident), 0);
		for (size_t page = 0; page < pages; page++)
			CHECK(resident[page] & 1);
		CHECK_BYTES(memory, zeros, sizes[i]);
		env_unmap(memory, sizes[i]);
		CHECK(mincore(memory, sizes[i], resident) && errno == ENOMEM);
	}
}

TEST(more_than_the_machine_has_is_refused)
{
	struct sysinfo machine;

	CHECK_EQ(sysinfo(&machine), 0);
	CHECK(!env_map(machine.totalram * machine.mem_unit, ENV_ANY_NODE));
	CHECK(!env_map(SIZE_MAX, ENV_ANY_NODE));
}

static uint32_t crc32c_by_bits(const uint8_t *data, size_t length)
{
	uint32_t crc = UINT32_MAX;

	while (length--) {
		crc ^= *data++;
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
	}
	return ~crc;
}

TEST(crc32c_is_the_standard_one_in_any_pieces)
{
	uint8_t data[300];

	CHECK_EQ(env_crc32c(0, "123456789", 9), 0xe3069283);
	random_fill(data, sizeof(data));
	for (int round = 0; round < 500; round++) {
		size_t start = random_below(16), first = random_below(140),
		       second = random_below(140);
		uint32_t crc = env_crc32c(0, data + start, first);

		CHECK_EQ(env_crc32c(crc, data + start + first, second),
			 crc32c_by_bits(data + start, first + second));
	}
}

TEST(blocks_in_a_row_each_get_their_own_crc32c)
{
	enum { MOST_BLOCKS = 20, LARGEST = 4096 };
	static uint8_t data[MOST_BLOCKS * LARGEST + 8];

	random_fill(data, sizeof(data));
	for (size_t size = 512; size <= LARGEST; size *= 2)
		for (size_t count = 0; count <= MOST_BLOCKS; count++) {
			const uint8_t *start = data + random_below(8);
			uint32_t sums[MOST_BLOCKS + 1] = {0};

			env_crc32c_blocks(start, size, count, sums);
			for (size_t i = 0; i < count; i++)
				CHECK_EQ(sums[i], crc32c_by_bits(start + i * size, size));
			CHECK_EQ(sums[count], 0);
		}
}
