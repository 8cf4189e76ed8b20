/* Seeded random numbers (SplitMix64), the same on every machine. */
#include "test.h"

#include <string.h>

static uint64_t state;

void random_seed(uint64_t seed)
{
	store_once(state, seed);
}

uint64_t random_u64(void)
{
	uint64_t z = __atomic_add_fetch(&state, UINT64_C(0x9e3779b97f4a7c15), __ATOMIC_RELAXED);

	z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
	return z ^ z >> 31;
}

uint64_t random_below(uint64_t bound)
{
	CHECK(bound > 0);
	return random_u64() % bound;
}

uint64_t random_between(uint64_t lowest, uint64_t highest)
{
	return lowest + random_below(highest - lowest + 1);
}

bool random_one_in(uint64_t n)
{
	return !random_below(n);
}

void random_fill(void *data, size_t size)
{
	for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
		uint64_t word = random_u64();

		memcpy((char *)data + done, &word, MIN(sizeof(word), size - done));
	}
}
