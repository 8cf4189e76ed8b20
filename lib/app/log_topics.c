/* Topics of debug messages. A script written for SPDK must not fail for naming one that we lack. */
#include <penstock/app.h>

#include <penstock/log.h>
#include <string.h>

/* What comes before the first underscore. */
static const char *const spdk_families[] = {
	"accel", "aio",	    "app", "bdev",  "blob",   "ftl",	"gpt",	 "ioat",
	"json",	 "keyring", "log", "lvol",  "nbd",    "notify", "nvme",	 "nvmf",
	"opal",	 "reactor", "rpc", "scsi",  "sock",   "thread", "trace", "uring",
	"vbdev", "vfio",    "vfu", "vhost", "virtio", "vmd",
};

static bool is_spdk_topic(const char *topic)
{
	size_t length = strcspn(topic, "_");

	for (size_t i = 0; i < ARRAY_SIZE(spdk_families); i++)
		if (strlen(spdk_families[i]) == length && !strncmp(spdk_families[i], topic, length))
			return true;
	return false;
}

int app_set_log_topic(const char *topic, bool enabled)
{
	int rc = log_set_flag(topic, enabled);

	if (!rc || !is_spdk_topic(topic))
		return rc;
	log_notice("ignoring log topic %s, on which Penstock has no debug messages", topic);
	return 0;
}
