/* Secrets that are read from files. */
#include <ctype.h>
#include <fcntl.h>
#include <penstock/control.h>
#include <penstock/secret.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct secret *secret_new(const void *bytes, size_t length)
{
	struct secret *secret = secret_alloc(sizeof(*secret) + length + 1);

	if (!secret)
		return NULL;
	secret->length = length;
	if (bytes)
		memcpy(secret->bytes, bytes, length);
	return secret;
}

static int check_file(int fd, const char *path, size_t max_length, size_t *length,
		      struct error *err)
{
	struct stat file;

	if (fstat(fd, &file))
		return error_set(err, -errno, "cannot read the key file %s: %m", path);
	if (!S_ISREG(file.st_mode))
		return error_set(err, -EINVAL, "the key file %s is not a regular file", path);
	/* Its group may read it, which is how systemd and Kubernetes hand secrets over. */
	if (file.st_mode & (S_IWGRP | S_IRWXO))
		return error_set(
			err, -EPERM,
			"the key file %s is open to other users (mode %03o); run chmod 600 "
			"on it",
			path, file.st_mode & ACCESSPERMS);
	if (!file.st_size)
		return error_set(err, -EINVAL, "the key file %s is empty", path);
	if ((uint64_t)file.st_size > max_length)
		return error_set(err, -EFBIG,
				 "the key file %s has more than %zu bytes; is it the right file?",
				 path, max_length);
	*length = file.st_size;
	return 0;
}

static int read_all(int fd, const char *path, struct secret *secret, struct error *err)
{
	for (size_t done = 0; done < secret->length;) {
		ssize_t count = read(fd, secret->bytes + done, secret->length - done);

		if (count < 0)
			return error_set(err, -errno, "cannot read the key file %s: %m", path);
		if (!count)
			return error_set(err, -EIO, "the key file %s shrank while it was read",
					 path);
		done += count;
	}
	return 0;
}

int secret_read_file(const char *path, size_t max_length, struct secret **secret, struct error *err)
{
	/* Opening a FIFO would wait for a writer. */
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	size_t length = 0;

	*secret = NULL;
	if (fd < 0)
		return error_set(err, -errno, "cannot open the key file %s: %m", path);

	int rc = check_file(fd, path, max_length, &length, err);

	if (!rc) {
		*secret = secret_new(NULL, length);
		rc = *secret ? read_all(fd, path, *secret, err)
			     : error_set(err, -ENOMEM, "no memory for the key in %s", path);
	}
	close(fd);
	if (rc) {
		secret_free(*secret);
		*secret = NULL;
	}
	return rc;
}

struct reading {
	const char *path;
	size_t max_length;
	struct secret **secret;
	struct error *err;
};

static int read_on_helper(void *arg)
{
	const struct reading *reading = arg;

	return secret_read_file(reading->path, reading->max_length, reading->secret, reading->err);
}

int secret_read_file_wait(const char *path, size_t max_length, struct secret **secret,
			  struct error *err)
{
	return blocking_call_wait(read_on_helper, &(struct reading){path, max_length, secret, err});
}

void secret_trim(struct secret *secret)
{
	size_t start = strncmp((char *)secret->bytes, "\xef\xbb\xbf", 3) ? 0 : 3;
	size_t end = secret->length;

	while (start < end && isspace(secret->bytes[start]))
		start++;
	while (start < end && isspace(secret->bytes[end - 1]))
		end--;
	memmove(secret->bytes, secret->bytes + start, end - start);
	memset(secret->bytes + end - start, 0, secret->length - (end - start));
	secret->length = end - start;
}
