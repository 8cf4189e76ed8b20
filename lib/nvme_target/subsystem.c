/* A subsystem and its namespaces, which come, grow and go under running controllers. */
#include "internal.h"

#include <ctype.h>
#include <string.h>

#define NQN_MAX_BYTES 223
#define FIELD_SIZE(field) sizeof(((struct nvme_identify_controller *)0)->field)

/* nqn.YYYY-MM.DOMAIN:NAME */
static bool is_nqn(const char *text)
{
	static const char form[] = "nqn.9999-99.";

	for (const char *want = form; *want; want++, text++)
		if (*want == '9' ? !isdigit((unsigned char)*text) : *text != *want)
			return false;

	const char *colon = strchr(text, ':');

	return colon && colon > text && colon[1];
}

static int check_text(const char *parameter, const char *text, size_t max, struct error *err)
{
	bool printable = true;

	for (const char *c = text; *c; c++)
		printable &= *c >= ' ' && *c <= '~';
	if (printable && strlen(text) <= max)
		return 0;
	return error_set(err, -EINVAL, "%s must be at most %zu printable ASCII characters",
			 parameter, max);
}

static int check_options(const struct nvmet_subsystem_options *options, struct error *err)
{
	assert(options->max_namespaces && options->max_namespaces <= NVMET_MAX_NAMESPACES);
	if (!is_nqn(options->nqn) || strlen(options->nqn) > NQN_MAX_BYTES)
		return error_set(err, -EINVAL,
				 "nqn '%.230s' is not like nqn.2024-01.org.example:name, in at "
				 "most %d bytes",
				 options->nqn, NQN_MAX_BYTES);
	if (options->min_cntlid > options->max_cntlid)
		return error_set(err, -EINVAL, "min_cntlid must not be above max_cntlid");
	return check_text("serial_number", options->serial_number, FIELD_SIZE(sn), err)
		       ?: check_text("model_number", options->model_number, FIELD_SIZE(mn), err);
}

struct nvmet_subsystem *nvmet_subsystem_create(const struct nvmet_subsystem_options *options,
					       struct error *err)
{
	if (check_options(options, err))
		return NULL;

	struct nvmet_subsystem *subsystem = zalloc(sizeof(*subsystem));

	subsystem->options = *options;
	subsystem->options.nqn = string_copy(options->nqn);
	subsystem->options.serial_number = string_copy(options->serial_number);
	subsystem->options.model_number = string_copy(options->model_number);
	subsystem->namespaces = zalloc(options->max_namespaces * sizeof(struct nvmet_namespace));
	list_init(&subsystem->controllers);
	return subsystem;
}

static void unlock(struct nvmet_subsystem *subsystem)
{
	if (!ref_unlock(&subsystem->ref) || !subsystem->ref.going)
		return;
	free((char *)subsystem->options.nqn);
	free((char *)subsystem->options.serial_number);
	free((char *)subsystem->options.model_number);
	free(subsystem->namespaces);
	free(subsystem);
}

struct nvmet_namespace *nvmet_namespace_find(const struct nvmet_subsystem *subsystem, uint32_t nsid)
{
	if (nsid - 1 >= subsystem->options.max_namespaces || !subsystem->namespaces[nsid - 1].desc)
		return NULL;
	return &subsystem->namespaces[nsid - 1];
}

struct nvmet_namespace *nvmet_namespace_after(const struct nvmet_subsystem *subsystem,
					      uint32_t nsid)
{
	for (uint32_t i = nsid; i < subsystem->options.max_namespaces; i++)
		if (subsystem->namespaces[i].desc)
			return &subsystem->namespaces[i];
	return NULL;
}

/* A queue copies the namespaces when it resumes. */
static void replace_wait(struct nvmet_subsystem *subsystem, uint32_t nsid,
			 struct nvmet_namespace namespace)
{
	struct nvmet_controller *controller;

	list_for_each(controller, &subsystem->controllers, link)
		nvmet_queues_halt_wait(controller);
	subsystem->namespaces[nsid - 1] = namespace;
	list_for_each(controller, &subsystem->controllers, link)
		nvmet_queues_run_wait(controller);
	nvmet_namespace_changed(subsystem, nsid);
}

static void remove_wait(struct nvmet_subsystem *subsystem, const struct nvmet_namespace *namespace)
{
	struct bdev_desc *desc = namespace->desc;

	replace_wait(subsystem, namespace->ids.nsid, (struct nvmet_namespace){0});
	bdev_close_wait(desc);
}

/* By the time that the lock is ours, `desc` may have been closed. So removal goes by the bdevs. */
static void bdev_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct nvmet_subsystem *subsystem = arg;
	const struct nvmet_namespace *namespace;

	if (event == BDEV_EVENT_REPLACE)
		return;
	if (event == BDEV_EVENT_RESIZE) {
		nvmet_for_each_namespace(namespace, subsystem)
			if (namespace->desc == desc)
				nvmet_namespace_changed(subsystem, namespace->ids.nsid);
		return;
	}
	ref_lock_wait(&subsystem->ref);
	nvmet_for_each_namespace(namespace, subsystem) {
		if (!bdev_of(namespace->desc)->ref.going)
			continue;
		log_notice("%s: bdev %s is going, and namespace %u with it", subsystem->options.nqn,
			   bdev_of(namespace->desc)->name, namespace->ids.nsid);
		remove_wait(subsystem, namespace);
	}
	unlock(subsystem);
}

void nvmet_subsystem_destroy_wait(struct nvmet_subsystem *subsystem)
{
	const struct nvmet_namespace *namespace;

	assert(list_is_empty(&subsystem->controllers));
	ref_retire(&subsystem->ref);
	ref_lock_wait(&subsystem->ref);
	nvmet_for_each_namespace(namespace, subsystem)
		remove_wait(subsystem, namespace);
	unlock(subsystem);
}

static int choose_nsid(const struct nvmet_subsystem *subsystem, uint32_t *nsid, struct error *err)
{
	uint32_t max = subsystem->options.max_namespaces;

	if (*nsid > max)
		return error_set(err, -EINVAL, "nsid %u is above max_namespaces, which is %u",
				 *nsid, max);
	if (nvmet_namespace_find(subsystem, *nsid))
		return error_set(err, -EEXIST, "nsid %u is in use", *nsid);
	for (uint32_t next = 1; !*nsid && next <= max; next++)
		if (!nvmet_namespace_find(subsystem, next))
			*nsid = next;
	return *nsid ? 0 : error_set(err, -ENOSPC, "all of its %u namespaces are in use", max);
}

/* A host takes two namespaces with one identifier for two paths to the same data. */
static int choose_ids(const struct nvmet_subsystem *subsystem, const struct bdev *bdev,
		      struct nvmet_namespace_ids *ids, struct error *err)
{
	static const uint8_t no_eui64[sizeof(ids->eui64)];
	const struct nvmet_namespace *other;

	if (uuid_is_null(ids->uuid))
		uuid_copy(ids->uuid, bdev->uuid);
	if (uuid_is_null(ids->nguid))
		uuid_copy(ids->nguid, ids->uuid);
	nvmet_for_each_namespace(other, subsystem)
		if (!uuid_compare(ids->uuid, other->ids.uuid) ||
		    !uuid_compare(ids->nguid, other->ids.nguid) ||
		    (memcmp(ids->eui64, no_eui64, sizeof(no_eui64)) != 0 &&
		     !memcmp(ids->eui64, other->ids.eui64, sizeof(no_eui64))))
			return error_set(err, -EEXIST,
					 "namespace %u has the same uuid, nguid or eui64",
					 other->ids.nsid);
	return choose_nsid(subsystem, &ids->nsid, err);
}

static int activate_wait(struct bdev_desc *desc, struct error *err)
{
	return bdev_of(desc)->read_only ? 0 : bdev_activate_wait(desc, err);
}

static int add_wait(struct nvmet_subsystem *subsystem, const char *bdev_name,
		    struct nvmet_namespace namespace, struct error *err)
{
	struct bdev *bdev = bdev_get(bdev_name, err);

	if (!bdev)
		return -ENODEV;

	AUTO_FREE char *user = string_printf("subsystem %s", subsystem->options.nqn);
	struct bdev_open_options options = {
		.access = bdev->read_only ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_CLAIM,
		.user = user,
		.is_export = true,
		.event_wait = bdev_event_wait,
		.arg = subsystem,
	};
	int rc = bdev_open_wait(bdev, &options, &namespace.desc, err);

	if (rc)
		return rc;
	rc = choose_ids(subsystem, bdev, &namespace.ids, err);
	if (!rc && subsystem->writers)
		rc = activate_wait(namespace.desc, err);
	if (rc) {
		bdev_close_wait(namespace.desc);
		return rc;
	}
	replace_wait(subsystem, namespace.ids.nsid, namespace);
	return (int)namespace.ids.nsid;
}

int nvmet_namespace_add_wait(struct nvmet_subsystem *subsystem, const char *bdev_name,
			     struct nvmet_namespace_ids ids, struct error *err)
{
	ref_lock_wait(&subsystem->ref);

	int rc = add_wait(subsystem, bdev_name, (struct nvmet_namespace){.ids = ids}, err);

	unlock(subsystem);
	return rc;
}

int nvmet_namespace_remove_wait(struct nvmet_subsystem *subsystem, uint32_t nsid, struct error *err)
{
	ref_lock_wait(&subsystem->ref);

	const struct nvmet_namespace *namespace = nvmet_namespace_find(subsystem, nsid);

	if (namespace)
		remove_wait(subsystem, namespace);
	unlock(subsystem);
	return namespace ? 0 : error_set(err, -ENOENT, "it has no namespace %u", nsid);
}

int nvmet_writer_join_wait(struct nvmet_subsystem *subsystem, struct error *err)
{
	const struct nvmet_namespace *namespace;

	subsystem->writers++;
	nvmet_for_each_namespace(namespace, subsystem) {
		int rc = activate_wait(namespace->desc, err);

		if (rc) {
			nvmet_writer_leave_wait(subsystem);
			return rc;
		}
	}
	return 0;
}

void nvmet_writer_leave_wait(struct nvmet_subsystem *subsystem)
{
	const struct nvmet_namespace *namespace;

	if (--subsystem->writers)
		return;
	nvmet_for_each_namespace(namespace, subsystem)
		bdev_deactivate_wait(namespace->desc);
}

int nvmet_flush_wait(struct nvmet_subsystem *subsystem)
{
	const struct nvmet_namespace *namespace;
	int rc = 0;

	nvmet_for_each_namespace(namespace, subsystem)
		rc = bdev_io_wait(namespace->desc, BDEV_FLUSH, 0, NULL, 0, 0) ?: rc;
	return rc;
}
