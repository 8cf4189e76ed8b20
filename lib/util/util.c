/* Errors, allocation that cannot fail, and lazy mappings. */
#include <penstock/log.h>
#include <penstock/util.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uuid/uuid.h>

void close_fd(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

bool read_first_line(const char *path, char *line, size_t size)
{
	FILE *file = fopen(path, "re");
	bool found = file && fgets(line, size, file);

	if (file)
		fclose(file);
	if (!found)
		line[0] = '\0';
	return found;
}

bool read_boot_id(unsigned char *id)
{
	char text[UUID_STR_LEN];

	return read_first_line("/proc/sys/kernel/random/boot_id", text, sizeof(text)) &&
	       uuid_parse(text, id) == 0;
}

void block_async_signals(sigset_t *previous)
{
	static const int faults[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
	sigset_t blocked;

	sigfillset(&blocked);
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
		sigdelset(&blocked, faults[i]);
	pthread_sigmask(SIG_BLOCK, &blocked, previous);
}

/* A message that was cut in the middle of a UTF-8 character could not go into a JSON reply. */
static void drop_partial_character(char *text)
{
	size_t end = strlen(text), start = end;
	unsigned char lead;

	while (start && (text[start - 1] & 0xc0) == 0x80)
		start--;
	if (!start)
		return;
	lead = text[--start];
	if (lead >= 0xc0 && end - start < 2U + (lead >= 0xe0) + (lead >= 0xf0))
		text[start] = '\0';
}

/* The arguments and `cause` may point into the message that is being replaced. */
static void set_message(struct error *err, const char *format, va_list args, const char *cause)
{
	char text[sizeof(err->message)] = "";
	size_t length = vsnprintf(text, sizeof(text), format, args);

	if (cause && length < sizeof(text))
		length += snprintf(text + length, sizeof(text) - length, ": %s", cause);
	if (length >= sizeof(text))
		drop_partial_character(text);
	memcpy(err->message, text, sizeof(text));
}

int error_set(struct error *err, int code, const char *format, ...)
{
	va_list args;

	if (!err)
		return code;
	va_start(args, format);
	set_message(err, format, args, NULL);
	va_end(args);
	return err->code = code;
}

int error_prefix(struct error *err, const char *format, ...)
{
	va_list args;

	/* The code went with the message, but the caller must still see a failure. */
	if (!err)
		return -EINVAL;
	va_start(args, format);
	set_message(err, format, args, err->message);
	va_end(args);
	return err->code;
}

static void *or_abort(void *memory)
{
	if (!memory) {
		log_error("out of memory");
		abort();
	}
	return memory;
}

void *zalloc(size_t size)
{
	return or_abort(calloc(1, MAX(size, 1)));
}

void *zalloc_aligned(size_t size)
{
	size = round_up(MAX(size, 1), CACHE_LINE);
	return memset(or_abort(aligned_alloc(CACHE_LINE, size)), 0, size);
}

char *string_copy(const char *text)
{
	return or_abort(strdup(text));
}

char *string_printf(const char *format, ...)
{
	va_list args;
	char *text;
	int length;

	va_start(args, format);
	length = vasprintf(&text, format, args);
	va_end(args);
	return or_abort(length < 0 ? NULL : text);
}

char *path_absolute(const char *path)
{
	AUTO_FREE char *folder = *path == '/' ? NULL : getcwd(NULL, 0);

	return folder ? string_printf("%s/%s", strcmp(folder, "/") ? folder : "", path)
		      : string_copy(path);
}

void *lazy_map(size_t size)
{
	void *address = mmap(NULL, size, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (address == MAP_FAILED)
		return NULL;
	/* Otherwise one touched byte could cost 2 MiB. */
	madvise(address, size, MADV_NOHUGEPAGE);
	return address;
}

void lazy_discard(void *address, size_t size)
{
	size_t page = getpagesize(), lead = -(uintptr_t)address % page;

	if (size > lead)
		madvise((char *)address + lead, round_down(size - lead, page), MADV_DONTNEED);
}

void lazy_unmap(void *address, size_t size)
{
	if (address)
		munmap(address, size);
}

void map_ahead(const void *address, size_t size)
{
	uintptr_t start = round_down((uintptr_t)address, getpagesize());

	madvise((void *)start, (uintptr_t)address + size - start, MADV_POPULATE_WRITE);
}
