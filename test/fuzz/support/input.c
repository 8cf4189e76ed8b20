/* Reading a fuzzer's input as a series of choices. */
#include "fuzz.h"

#include <string.h>

void fuzz_bytes(struct fuzz_input *input, void *to, size_t length)
{
	size_t part = MIN(length, input->size);

	if (!length)
		return;
	memset(to, 0, length);
	if (!part)
		return;
	memcpy(to, input->data, part);
	input->data += part;
	input->size -= part;
}

uint64_t fuzz_number(struct fuzz_input *input, size_t length)
{
	uint64_t number = 0;

	assert(length <= sizeof(number));
	fuzz_bytes(input, &number, length);
	return number;
}

uint64_t fuzz_below(struct fuzz_input *input, uint64_t limit)
{
	size_t length = 0;

	for (uint64_t rest = limit - 1; rest; rest >>= 8)
		length++;
	return fuzz_number(input, length) % limit;
}

uint64_t fuzz_mostly(struct fuzz_input *input, uint64_t usual)
{
	switch (fuzz_below(input, 32)) {
	case 1:
		return usual + (int8_t)fuzz_number(input, 1);
	case 2:
		return usual ^ BIT(fuzz_below(input, 64));
	case 3:
		return fuzz_number(input, 8);
	default:
		return usual;
	}
}
