/*
 * The file of a record of unflushed writes, and judging the one that an earlier daemon has left.
 *
 * The guests on a disk come back one by one, through stacks that may not exist yet. So the file
 * names their marks (cache.c), and a loss is told by leaving those.
 */
#include "unflushed.h"

#include <fcntl.h>
#include <inttypes.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static unsigned open_count;

static off_t mapped_bytes(unsigned queue_count)
{
	return (off_t)(sizeof(struct unflushed_file) + queue_count * sizeof(struct change_log));
}

static struct unflushed_file *map(int fd, unsigned queue_count)
{
	void *file =
		mmap(NULL, mapped_bytes(queue_count), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	return file == MAP_FAILED ? NULL : file;
}

static void publish(struct unflushed *record, int fd, struct unflushed_file *file)
{
	record->fd = fd;
	store_release(record->file, file);
	open_count++;
}

/* Guests. */

static off_t place_of_guest(unsigned queue_count, size_t index)
{
	return mapped_bytes(queue_count) + (off_t)(index * sizeof(uuid_t));
}

/* Returns an array that the caller frees. */
static uuid_t *read_guests(int fd, unsigned queue_count, size_t *count)
{
	off_t start = place_of_guest(queue_count, 0), size = MAX(lseek(fd, 0, SEEK_END) - start, 0);
	uuid_t *guests = zalloc(size + 1);

	*count = MAX(pread(fd, guests, size, start), 0) / sizeof(uuid_t);
	return guests;
}

static void list_guest(const struct unflushed *record, const uuid_t mark, bool is_there)
{
	static const uuid_t nobody;
	size_t count, place;
	AUTO_FREE uuid_t *guests = read_guests(record->fd, record->queue_count, &count);

	place = count;
	for (size_t i = 0; i < count; i++) {
		bool is_listed = !uuid_compare(guests[i], mark);

		if (is_listed && is_there)
			return;
		if (is_there ? uuid_is_null(guests[i]) : is_listed)
			place = i;
	}
	if ((is_there || place < count) &&
	    pwrite(record->fd, is_there ? mark : nobody, sizeof(uuid_t),
		   place_of_guest(record->queue_count, place)) < 0)
		log_error("bdev %s: cannot add a guest to %s: %m; only this daemon can tell it of "
			  "lost writes",
			  record->bdev->name, record->path);
}

void unflushed_list_guest(const struct bdev *bdev, const uuid_t mark, bool is_there)
{
	if (!open_count || take_over_is_arriving())
		return;
	if (bdev->unflushed && bdev->unflushed->file)
		list_guest(bdev->unflushed, mark, is_there);
	for_each_base(base, bdev)
		if (access_writes(base->options.access))
			unflushed_list_guest(base->bdev, mark, is_there);
}

/* An earlier daemon's record. */

static bool read_through_wait(void *desc, uint64_t offset, void *data, uint32_t length)
{
	return !bdev_io_wait(desc, BDEV_READ, 0, data, offset, length);
}

static bool is_sound(const struct unflushed_file *file)
{
	for (unsigned i = 0; i < file->queue_count; i++)
		if (file->logs[i].end - file->logs[i].first > MAX_CHANGES)
			return false;
	return true;
}

/* The flush comes first, so that whatever is read afterwards cannot be lost any more. */
static const char *find_fault_wait(const struct unflushed_file *file, struct bdev_desc *desc)
{
	const struct bdev *bdev = desc->bdev;
	uint64_t count = unflushed_count_in(file);

	if (!count)
		return NULL;

	const char *fault = cache_own_flush_wait(desc)
				    ? "did not flush them"
				    : unflushed_read_back_from_wait(
					      file, bdev,
					      (struct unflushed_reader){
						      .read_wait = read_through_wait, .arg = desc});

	if (!fault)
		log_notice("bdev %s: an earlier daemon left %" PRIu64
			   " unflushed write%s; reading back shows that none was lost",
			   bdev->name, count, count == 1 ? "" : "s");
	return fault;
}

static void judge_wait(const struct unflushed *record, int fd, struct bdev_desc *desc)
{
	const struct bdev *bdev = record->bdev;
	struct unflushed_file head, *file = NULL;

	if (pread(fd, &head, sizeof(head), 0) != sizeof(head) || !head.version)
		return;
	if (head.version == UNFLUSHED_VERSION && head.block_size == bdev->block_size &&
	    head.queue_count && lseek(fd, 0, SEEK_END) >= mapped_bytes(head.queue_count))
		file = map(fd, head.queue_count);

	const char *fault = file && is_sound(file)
				    ? find_fault_wait(file, desc)
				    : "cannot be asked for them, since their record is damaged";

	if (file)
		munmap(file, mapped_bytes(head.queue_count));
	if (!fault)
		return;
	log_error("bdev %s may have lost writes that an earlier daemon left unflushed: its device "
		  "%s. Each guest's next flush fails; check the file systems on it",
		  bdev->name, fault);

	size_t count = 0;
	AUTO_FREE uuid_t *guests = file ? read_guests(fd, head.queue_count, &count) : NULL;

	for (size_t i = 0; i < count; i++)
		if (!uuid_is_null(guests[i]))
			cache_leave_mark(bdev, guests[i]);
	if (!file)
		bdev_pass_cache_loss(record->bdev);
}

/* This daemon's. */

/* Anybody can make a file there, and checksums say something of a guest's data. */
static int open_own(const char *path)
{
	int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
	struct stat status;

	if (fd < 0 || (!fstat(fd, &status) && S_ISREG(status.st_mode) &&
		       status.st_uid == geteuid() && status.st_nlink == 1))
		return fd;
	close(fd);
	errno = EPERM;
	return -1;
}

static struct unflushed_file *start_afresh(const struct unflushed *record, int fd)
{
	unsigned count = record->queue_count;

	if (ftruncate(fd, 0) || ftruncate(fd, mapped_bytes(count)) ||
	    fallocate(fd, 0, 0, sizeof(struct unflushed_file)) ||
	    fallocate(fd, 0, place_of_guest(count, 0), sizeof(uuid_t)))
		return NULL;
	for (unsigned i = 0; i < count; i++)
		if (fallocate(fd, 0, mapped_bytes(i), offsetof(struct change_log, changes)))
			return NULL;

	struct unflushed_file *file = map(fd, count);

	if (file) {
		file->block_size = record->bdev->block_size;
		file->queue_count = count;
		store_release(file->version, UNFLUSHED_VERSION);
	}
	return file;
}

void unflushed_activate_wait(struct bdev_desc *desc)
{
	struct unflushed *record = desc->bdev->unflushed;

	if (!record || record->file || record->has_tried || take_over_is_arriving())
		return;
	record->has_tried = true;

	int fd = open_own(record->path);
	struct unflushed_file *file = NULL;

	if (fd >= 0) {
		judge_wait(record, fd, desc);
		file = start_afresh(record, fd);
	}
	if (!file) {
		log_warning("bdev %s: cannot keep %s: %m; so each write is flushed, which is slow",
			    record->bdev->name, record->path);
		close_fd(&fd);
		return;
	}
	publish(record, fd, file);
	take_over_changed(TAKE_OVER_CONNECTIONS, "a disk has got its first writer");
	log_notice("bdev %s: %s tells the next daemon of writes that nobody has flushed",
		   record->bdev->name, record->path);
}

/* A successor goes on in the same file. */

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct unflushed *record = container_of(part, struct unflushed, part);

	(void)err;
	if (record->file)
		json_object_set_new(state, "fd", take_over_give_fd(record->fd));
	return 0;
}

static int adopt_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	struct unflushed *record = container_of(part, struct unflushed, part);
	int fd = take_over_fd(json_object_get(state, "fd"));

	if (fd < 0)
		return 0;

	struct unflushed_file head, *file = NULL;

	/* This daemon may have fewer reactors. */
	if (pread(fd, &head, sizeof(head), 0) == sizeof(head) &&
	    head.version == UNFLUSHED_VERSION && head.queue_count >= record->queue_count)
		file = map(fd, head.queue_count);
	if (!file)
		return error_set(err, -EINVAL, "%s is of another version, or for fewer queues",
				 record->path);
	record->queue_count = head.queue_count;
	publish(record, fd, file);
	return 0;
}

static const struct take_over_ops take_over_ops = {
	.kind = "record of unflushed writes",
	.rank = TAKE_OVER_DEVICE,
	.connections = {.save = save, .adopt_wait = adopt_wait},
};

void unflushed_create(struct bdev *bdev, const uuid_t id, unsigned queue_count)
{
	struct unflushed *record = zalloc(sizeof(*record));
	char text[UUID_STR_LEN];

	uuid_unparse_lower(id, text);
	record->fd = -1;
	record->bdev = bdev;
	record->queue_count = queue_count;
	record->path = string_printf(HOST_MARK_PREFIX "unflushed-%s", text);
	take_over_add(&record->part, &take_over_ops, text);
	bdev->unflushed = record;
}

void unflushed_destroy(struct unflushed *record)
{
	if (!record)
		return;
	take_over_remove(&record->part);
	if (record->file) {
		if (!unflushed_count(record) && !take_over_is_arriving())
			unlink(record->path);
		munmap(record->file, mapped_bytes(record->queue_count));
		close(record->fd);
		open_count--;
	}
	free(record->path);
	free(record);
}
