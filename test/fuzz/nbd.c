/*
 * A client that strays from the NBD protocol, in the handshake and after it, cuts its bytes
 * anywhere and hangs up at any point. Besides the sanitizers' checks: the server comes to the end
 * of every conversation, and what is exported read-only stays as it was.
 */
#include "support/fuzz.h"

#include <module/export/nbd/wire.h>
#include <penstock/bdev.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE_US 20000000
#define DISK_BYTES (1 << 20)
#define MOST_SENT_BYTES 16384 /* of one write */

struct script {
	struct fuzz_input *input;
	size_t length;
	uint8_t bytes[256 * KiB];
};

static const char *const exports[] = {"volume", "snapshot", "ram", ""};
static const char *const queries[] = {"base:allocation", "qemu:dirty-bitmap:changed",
				      "base:", "qemu:", ""};

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static struct bdev_desc *ram;

static void put_bytes(struct script *script, const void *bytes, size_t length)
{
	length = MIN(length, sizeof(script->bytes) - script->length);
	memcpy(script->bytes + script->length, bytes, length);
	script->length += length;
}

static void put_exact(struct script *script, uint64_t number, size_t size)
{
	number = htobe64(number);
	put_bytes(script, (uint8_t *)(&number + 1) - size, size);
}

/* Returns what it has put. */
static uint64_t put(struct script *script, uint64_t usual, size_t size)
{
	uint64_t number = fuzz_mostly(script->input, usual);

	put_exact(script, number, size);
	return number;
}

static void put_string(struct script *script, const char *string)
{
	put(script, strlen(string), 4);
	put_bytes(script, string, strlen(string));
}

static void put_option(struct script *script, uint32_t option, const char *export)
{
	put(script, NBD_OPTION_MAGIC, 8);
	put(script, option, 4);
	put_exact(script, 0, 4);

	size_t start = script->length;
	unsigned count = fuzz_below(script->input, 4);

	if (option == NBD_OPT_EXPORT_NAME) {
		put_bytes(script, export, strlen(export));
	} else if (option == NBD_OPT_INFO || option == NBD_OPT_GO) {
		put_string(script, export);
		put(script, count, 2);
		while (count--)
			put(script, NBD_INFO_BLOCK_SIZE, 2);
	} else if (option == NBD_OPT_LIST_META_CONTEXT || option == NBD_OPT_SET_META_CONTEXT) {
		put_string(script, export);
		put(script, count, 4);
		while (count--)
			put_string(script, queries[fuzz_below(script->input, ARRAY_SIZE(queries))]);
	}

	uint32_t length = htobe32(fuzz_mostly(script->input, script->length - start));

	memcpy(script->bytes + start - sizeof(length), &length, sizeof(length));
}

static void put_request(struct script *script)
{
	static uint8_t payload[MOST_SENT_BYTES] = {[0 ... MOST_SENT_BYTES - 1] = 0xa5};
	struct fuzz_input *input = script->input;
	uint16_t type = fuzz_below(input, NBD_CMD_BLOCK_STATUS + 2);

	put(script, NBD_REQUEST_MAGIC, 4);
	put(script, 0, 2);
	put_exact(script, type, 2);
	put_exact(script, script->length, 8);
	put(script, fuzz_below(input, 256) * (DISK_BYTES / 256), 8);

	uint32_t length = put(script, fuzz_below(input, 5) * 4096, 4);

	if (type == NBD_CMD_WRITE)
		put_bytes(script, payload, MIN(length, sizeof(payload)));
}

static void write_script(struct script *script)
{
	struct fuzz_input *input = script->input;
	const char *export = exports[fuzz_below(input, ARRAY_SIZE(exports))];

	put(script, NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES, 4);
	if (!fuzz_below(input, 2)) {
		put_option(script, NBD_OPT_STRUCTURED_REPLY, export);
		put_option(script, NBD_OPT_SET_META_CONTEXT, export);
	}
	for (unsigned count = fuzz_below(input, 4); count; count--)
		put_option(script, fuzz_below(input, NBD_OPT_SET_META_CONTEXT + 2),
			   exports[fuzz_below(input, ARRAY_SIZE(exports))]);
	put_option(script, NBD_OPT_GO, export);
	for (unsigned count = 0; input->size && count < 200; count++)
		put_request(script);
}

/* Reads all the while, since the server takes nothing more from a client that does not. */
static void converse_wait(int fd, const struct script *script, size_t cut, bool awaits_end)
{
	static uint8_t replies[256 * KiB];

	for (size_t done = 0;;) {
		bool has_more = done < script->length;
		int events = fd_wait(fd, has_more ? POLLIN | POLLOUT : POLLIN, PATIENCE_US);

		FUZZ_CHECK(events > 0);
		if (events & ~POLLOUT && read(fd, replies, sizeof(replies)) <= 0)
			return;
		if (!(events & POLLOUT))
			continue;

		ssize_t count = write(fd, script->bytes + done, MIN(cut, script->length - done));

		done += MAX(count, 0);
		if (done < script->length)
			continue;
		if (!awaits_end)
			return;
		shutdown(fd, SHUT_WR);
	}
}

static void export_wait(const char *name, const char *bdev, const char *more)
{
	AUTO_FREE char *params = string_printf(
		"{\"name\":\"%s\",\"bdev_name\":\"%s\",\"socket\":\"nbd\"%s}", name, bdev, more);

	fuzz_rpc_wait("nbd_create_export", params);
}

void fuzz_setup_wait(void)
{
	fuzz_rpc_wait("bdev_malloc_create",
		      "{\"name\":\"ram\",\"block_size\":512,\"num_blocks\":64}");
	fuzz_rpc_wait("bdev_malloc_create",
		      "{\"name\":\"base\",\"block_size\":4096,\"num_blocks\":8192}");
	fuzz_rpc_wait("bdev_lvol_create_lvstore", "{\"bdev_name\":\"base\",\"lvs_name\":\"s\"}");
	fuzz_rpc_wait("bdev_lvol_create",
		      "{\"lvs_name\":\"s\",\"lvol_name\":\"v\",\"size_in_mib\":1}");
	fuzz_rpc_wait("bdev_lvol_snapshot", "{\"lvol_name\":\"s/v\",\"snapshot_name\":\"a\"}");
	export_wait("volume", "s/v", ",\"writable\":true");
	export_wait("snapshot", "s/a", ",\"changed_since\":\"s/a\"");
	export_wait("ram", "ram", "");
	FUZZ_CHECK(!bdev_open_wait(bdev_find("ram"), &(struct bdev_open_options){0}, &ram, NULL));
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/nbd", fuzz_folder());
}

void fuzz_one_wait(struct fuzz_input *input)
{
	static struct script script;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	size_t cut = sizeof(script.bytes) >> fuzz_below(input, 16), dropped = fuzz_mostly(input, 0);
	bool awaits_end = fuzz_below(input, 8) != 1;
	struct bdev_stats stats;

	script.input = input;
	script.length = 0;
	write_script(&script);
	script.length -= dropped % script.length;
	FUZZ_CHECK(!connect(fd, (struct sockaddr *)&address, sizeof(address)));
	converse_wait(fd, &script, MAX(cut, script.length / 64), awaits_end);
	close_fd(&fd);
	bdev_stats_wait(bdev_of(ram), &stats, BDEV_STATS_KEEP);
	FUZZ_CHECK(!stats.op[BDEV_WRITE].count && !stats.op[BDEV_UNMAP].count &&
		   !stats.op[BDEV_WRITE_ZEROES].count && !stats.errors);
}
