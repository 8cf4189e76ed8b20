/* Checks that say what they found. CUnit's own are for one thread, and longjmp() out of a fiber. */
#include "test.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void test_fail(const char *file, int line, const char *format, ...)
{
	va_list args;

	printf("\n    %s:%d: ", file, line);
	va_start(args, format);
	vprintf(format, args);
	va_end(args);
	printf("\n");
	fflush(stdout);
	_exit(EXIT_FAILURE);
}

void test_check_equal(const char *file, int line, const char *text, int64_t got, int64_t wanted)
{
	if (got != wanted)
		test_fail(file, line, "%s is %" PRId64 ", not %" PRId64, text, got, wanted);
}

void test_check_text(const char *file, int line, const char *got, const char *wanted, bool whole)
{
	if (!got || (whole ? strcmp(got, wanted) != 0 : !strstr(got, wanted)))
		test_fail(file, line, "\"%s\" %s \"%s\"", got ? got : "(null)",
			  whole ? "is not" : "lacks", wanted);
}

void test_check_bytes(const char *file, int line, const void *got, const void *wanted, size_t size)
{
	const uint8_t *a = got, *b = wanted;
	size_t i = 0;

	if (!size || !memcmp(a, b, size))
		return;
	while (a[i] == b[i])
		i++;
	test_fail(file, line, "byte %zu of %zu is 0x%02x, not 0x%02x", i, size, a[i], b[i]);
}

void test_spawn(void (*run)(void *arg), void *arg)
{
	CHECK_EQ(fiber_spawn(run, arg), 0);
}
