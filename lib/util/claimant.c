/* Who a daemon is, and what the kernel can tell about the one that a claim names. */
#include <penstock/claimant.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* In /proc/PID/stat, as proc(5) numbers them. */
#define FIELD_NAME 2
#define FIELD_FLAGS 9
#define FIELD_START_TIME 22
#define PF_EXITING 4

struct process {
	uint64_t flags, start_time;
};

/* All zeros where /proc does not show it. */
static struct process look_at(const char *path)
{
	struct process process = {0};
	char line[1024];
	const char *space = read_first_line(path, line, sizeof(line)) ? strrchr(line, ')') : NULL;

	for (unsigned field = FIELD_NAME + 1; space && (space = strchr(space + 1, ' ')); field++) {
		if (field == FIELD_FLAGS)
			process.flags = strtoull(space, NULL, 10);
		if (field == FIELD_START_TIME)
			process.start_time = strtoull(space, NULL, 10);
	}
	return process;
}

/* A machine's id is not for publishing, and copies of one system image often share it. */
static void identify_host(struct claimant *self)
{
	static const uuid_t name_space = "penstock host";
	char machine_id[64];

	gethostname(self->host_name, sizeof(self->host_name) - 1);
	read_first_line("/etc/machine-id", machine_id, sizeof(machine_id));

	AUTO_FREE char *name = string_printf("%s/%s", machine_id, self->host_name);

	uuid_generate_sha1(self->host_id, name_space, name, strlen(name));
}

void claimant_identify_self(struct claimant *self)
{
	struct stat status;

	*self = (struct claimant){.pid = getpid(),
				  .start_time = look_at("/proc/self/stat").start_time};
	identify_host(self);
	read_boot_id(self->boot_id);
	if (stat("/proc/self/ns/pid", &status) == 0)
		self->pid_namespace = status.st_ino;
}

/* Of a process in our own PID namespace. */
static enum presence ask_kernel(const struct claimant *other)
{
	if (kill(other->pid, 0) < 0 && errno == ESRCH)
		return PRESENCE_GONE;

	AUTO_FREE char *path = string_printf("/proc/%u/stat", other->pid);
	struct process process = look_at(path);

	/* Its number has been used again; or /proc hides it, or shows another namespace's. */
	if (!process.start_time || process.start_time != other->start_time)
		return PRESENCE_UNSEEN;
	return process.flags & PF_EXITING ? PRESENCE_GONE : PRESENCE_RUNNING;
}

enum presence claimant_presence(const struct claimant *other, const struct claimant *self)
{
	if (uuid_is_null(self->boot_id) || uuid_compare(other->boot_id, self->boot_id) != 0)
		return uuid_compare(other->host_id, self->host_id) == 0 ? PRESENCE_UNSEEN
									: PRESENCE_ELSEWHERE;
	if (!self->pid_namespace || other->pid_namespace != self->pid_namespace ||
	    (pid_t)other->pid <= 0)
		return PRESENCE_UNSEEN;
	return ask_kernel(other);
}
