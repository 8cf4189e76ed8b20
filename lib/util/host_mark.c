/* Marks: empty files in /dev/shm, which last as long as this host's guests can. */
#include <penstock/util.h>
#include <sys/stat.h>
#include <unistd.h>

static char *path_of(const char *name)
{
	return string_printf(HOST_MARK_PREFIX "%s", name);
}

void host_mark_set(const char *name)
{
	AUTO_FREE char *path = path_of(name);

	mknod(path, S_IFREG | 0444, 0);
}

bool host_mark_is_set(const char *name, uid_t trusted)
{
	AUTO_FREE char *path = path_of(name);
	struct stat mark;

	return lstat(path, &mark) == 0 &&
	       (mark.st_uid == 0 || mark.st_uid == geteuid() || mark.st_uid == trusted);
}

int host_mark_clear(const char *name)
{
	AUTO_FREE char *path = path_of(name);

	return unlink(path) < 0 ? -errno : 0;
}
