/* CRC-32C, by the processor's instruction. */
#include <penstock/env.h>
#include <rte_hash_crc.h>
#include <string.h>

uint32_t env_crc32c(uint32_t seed, const void *data, size_t length)
{
	const uint8_t *next = data;
	uint32_t crc = ~seed;

	/* DPDK loads whole words whatever the alignment, and takes a 32-bit length. */
	for (; length && (uintptr_t)next % sizeof(uint64_t); length--)
		crc = rte_hash_crc_1byte(*next++, crc);
	while (length) {
		size_t part = MIN(length, GiB);

		crc = rte_hash_crc(next, part, crc);
		next += part;
		length -= part;
	}
	return ~crc;
}

#define ABREAST 8

/* DPDK's is volatile and narrows each result, which keeps the compiler from interleaving them. */
#ifdef __x86_64__
#define add_word __builtin_ia32_crc32di
#else
#define add_word(crc, word) rte_hash_crc_8byte(word, crc)
#endif

/* Each step of a sum waits for the last, so the processor has room for several sums at once. */
static void sum_abreast(const uint8_t *data, size_t block_size, uint32_t *sums)
{
	uint64_t crcs[ABREAST];

	for (unsigned i = 0; i < ABREAST; i++)
		crcs[i] = UINT32_MAX;
	for (size_t line = 0; line < block_size; line += CACHE_LINE) {
		/* The processor's own prefetching does not follow so many strides. */
#pragma GCC unroll 8
		for (unsigned i = 0; i < ABREAST; i++)
			__builtin_prefetch(data + (2 * block_size + line) * ABREAST +
					   i * CACHE_LINE);
#pragma GCC unroll 64
		for (unsigned step = 0; step < ABREAST * CACHE_LINE / sizeof(uint64_t); step++) {
			unsigned i = step % ABREAST;
			uint64_t word;

			memcpy(&word, data + i * block_size + line + step / ABREAST * sizeof(word),
			       sizeof(word));
			crcs[i] = add_word(crcs[i], word);
		}
	}
	for (unsigned i = 0; i < ABREAST; i++)
		sums[i] = ~crcs[i];
}

void env_crc32c_blocks(const void *data, size_t block_size, size_t count, uint32_t *sums)
{
	const uint8_t *next = data;

	for (; count >= ABREAST; count -= ABREAST, next += ABREAST * block_size, sums += ABREAST)
		sum_abreast(next, block_size, sums);
	for (; count; count--, next += block_size)
		*sums++ = env_crc32c(0, next, block_size);
}
